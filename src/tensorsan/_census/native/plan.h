// Turns any shape and strides into the fewest, longest rows, and a kernel's words into counts.
#pragma once

#include "layout.h"

namespace tensorsan {

struct Request {
    u64 address, code;
    int rank;
    i64 shape[kMaxAxes], strides[kMaxAxes];
    bool banded = false;  // keep band_low <= column - row <= band_high of the last two axes
    i64 band_low = 0, band_high = 0;
    i64 offset = 0;         // in bits, from the address to the first value
    bool indirect = false;  // axis 0 is a table of pointers, and the offset counts from each
};

struct Counts {
    i64 nan, posinf, neginf, zero, subnormal, at_max;
    double max_abs;
    i64 first_bad;
};

// What the host keeps in order to read a kernel's words.
struct Summary {
    u64 code;
    u64 size;    // of the values that are read
    u64 repeat;  // how often zero strides show each of them

    Counts counts(const u64* words) const;
};

struct Plan {
    // Throws std::invalid_argument for a request that cannot describe memory.
    explicit Plan(const Request& request);

    const u8* address;
    Summary summary;
    Layout layout;
    Axis axes[kMaxAxes];
};

}  // namespace tensorsan
