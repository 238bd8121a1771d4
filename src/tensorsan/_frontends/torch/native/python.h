// Python objects and calls. Everything here needs the GIL.
#pragma once

#include <Python.h>

#include <cstdint>
#include <type_traits>
#include <utility>

namespace tensorsan {

// Python's error indicator is set.
struct PythonError {};

class Object {
  public:
    Object() = default;
    Object(const Object& other) : pointer_(Py_XNewRef(other.pointer_)) {}
    Object(Object&& other) noexcept : pointer_(other.release()) {}
    Object& operator=(Object other) noexcept { return std::swap(pointer_, other.pointer_), *this; }
    ~Object() { Py_XDECREF(pointer_); }

    // Takes the result of a call of the C API.
    static Object steal(PyObject* pointer) {
        if (!pointer) throw PythonError();
        Object object;
        object.pointer_ = pointer;
        return object;
    }
    static Object borrow(PyObject* pointer) { return steal(Py_NewRef(pointer ? pointer : Py_None)); }

    PyObject* get() const { return pointer_; }
    PyObject* release() { return std::exchange(pointer_, nullptr); }
    // False for None too.
    explicit operator bool() const { return pointer_ && pointer_ != Py_None; }

    bool is_true() const { return checked(PyObject_IsTrue(pointer_)); }
    int64_t integer() const { return checked(PyLong_AsLongLong(pointer_)); }
    double real() const { return checked(PyFloat_AsDouble(pointer_)); }
    Py_ssize_t size() const { return checked(PySequence_Size(pointer_)); }
    Object operator[](Py_ssize_t index) const { return steal(PySequence_GetItem(pointer_, index)); }
    Object attribute(PyObject* name) const { return steal(PyObject_GetAttr(pointer_, name)); }

    // Of an object's `__dict__`, which is several times quicker to ask than the object: whether the attribute is set
    // to anything but None or False.
    bool has(PyObject* name) const {
        PyObject* found = PyDict_GetItemWithError(pointer_, name);
        return found && found != Py_None && found != Py_False;
    }

    template <class... Arguments>
    Object operator()(const Arguments&... arguments) const;

  private:
    template <class Number>
    static Number checked(Number number) {
        if (number == -1 && PyErr_Occurred()) throw PythonError();
        return number;
    }

    PyObject* pointer_ = nullptr;
};

#define INTERNED(name)                                                 \
    [] {                                                               \
        static PyObject* interned = PyUnicode_InternFromString(#name); \
        return interned;                                               \
    }()
#define ATTRIBUTE(name) attribute(INTERNED(name))
#define HAS(name) has(INTERNED(name))

template <class Item>
Object to_python(const Item& item) {
    if constexpr (std::is_same_v<Item, Object>) return Object::borrow(item.get());
    else if constexpr (std::is_same_v<Item, PyObject*>) return Object::borrow(item);
    else if constexpr (std::is_same_v<Item, const char*>) return Object::steal(PyUnicode_FromString(item));
    else if constexpr (std::is_same_v<Item, bool>) return Object::borrow(item ? Py_True : Py_False);
    else if constexpr (std::is_floating_point_v<Item>) return Object::steal(PyFloat_FromDouble(item));
    else if constexpr (std::is_unsigned_v<Item>) return Object::steal(PyLong_FromUnsignedLongLong(item));
    else return Object::steal(PyLong_FromLongLong(item));
}

template <class... Items>
Object tuple_of(const Items&... items) {
    return Object::steal(PyTuple_Pack(sizeof...(items), to_python(items).get()...));
}

template <class Items, class Convert>
Object tuple_from(const Items& items, Convert convert) {
    Object tuple = Object::steal(PyTuple_New(Py_ssize_t(items.size())));
    Py_ssize_t index = 0;
    for (const auto& item : items) PyTuple_SET_ITEM(tuple.get(), index++, to_python(convert(item)).release());
    return tuple;
}

template <class Items>
Object tuple_from(const Items& items) {
    return tuple_from(items, [](const auto& item) { return item; });
}

template <class... Arguments>
Object Object::operator()(const Arguments&... arguments) const {
    const Object held[] = {to_python(arguments)..., Object()};
    static_assert(sizeof(Object) == sizeof(PyObject*));
    return steal(
        PyObject_Vectorcall(pointer_, reinterpret_cast<PyObject* const*>(held), sizeof...(arguments), nullptr));
}

// Holds a lock of Python's for as long as it lives.
class Locked {
  public:
    explicit Locked(const Object& lock) : release_(lock.ATTRIBUTE(release)) { lock.ATTRIBUTE(acquire)(); }
    ~Locked() {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        Py_XDECREF(PyObject_CallNoArgs(release_.get()));
        PyErr_Restore(type, value, traceback);
    }

  private:
    Object release_;
};

}  // namespace tensorsan
