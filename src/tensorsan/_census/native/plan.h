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

// The fewest axes that keep the row-major order, for a kernel whose result depends on each value's index.
// The two parts of a complex value count as two values. It takes no band and no table of pointers.
struct OrderedPlan {
    // Throws as Plan does.
    explicit OrderedPlan(const Request& request);

    const u8* address;
    u64 code;
    i64 start = 0;
    u64 size = 0;
    int axis_count = 0;
    // An outer axis whose slices lie between each other in memory, as the rows of a transposed matrix do; or 0.
    int interleaved = 0;
    Axis axes[kMaxAxes];  // innermost first
};

}  // namespace tensorsan
