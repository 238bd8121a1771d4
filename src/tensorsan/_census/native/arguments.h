// Reads the Python arguments that describe a view.
#pragma once

#include <nanobind/nanobind.h>

#include <stdexcept>

#include "plan.h"

namespace tensorsan {

namespace nb = nanobind;

// Below this, other threads would get less time than handing over the GIL takes.
constexpr u64 kValuesWorthUnlocking = 1 << 16;

template <class Pointer>
Pointer pointer(u64 address) {
    return reinterpret_cast<Pointer>(address);
}

inline i64 integer(nb::handle number) {
    const i64 value = PyLong_AsLongLong(number.ptr());
    if (value == -1 && PyErr_Occurred()) throw nb::python_error();
    return value;
}

inline int read_axes(const nb::tuple& numbers, i64* axes) {
    const size_t count = numbers.size();
    if (count > kMaxAxes) throw std::invalid_argument("an array can have at most 64 axes");
    for (size_t i = 0; i < count; ++i) axes[i] = integer(numbers[i]);
    return int(count);
}

inline Request read_request(u64 address, u64 code, const nb::tuple& shape, const nb::tuple& strides) {
    const int width = Encoding(code).width;
    if (width == 0 || (width > 8 && width != 16 && width != 32 && width != 64))
        throw std::invalid_argument("not the code of a format");
    Request request;
    request.address = address, request.code = code, request.rank = read_axes(shape, request.shape);
    if (read_axes(strides, request.strides) != request.rank)
        throw std::invalid_argument("the shape and the strides differ in length");
    return request;
}

}  // namespace tensorsan
