// A view as rows in the order of memory, and the way back to its own indices. Shared by both kernels.
#pragma once

#include "encoding.h"

namespace tensorsan {

constexpr int kMaxAxes = 64;

// A GPU has no integer divider.
struct Divisor {
    u64 value;
    u64 reciprocal;  // ~0 / value

    // Returns the remainder, and leaves the quotient in `number`.
    u64 split(u64& number) const {
#ifdef __CUDACC_RTC__
        u64 quotient = __umul64hi(number, reciprocal);
#else
        u64 quotient = u64((unsigned __int128)number * reciprocal >> 64);
#endif
        u64 remainder = number - quotient * value;
        if (remainder >= value) {
            remainder -= value;
            ++quotient;
        }
        number = quotient;
        return remainder;
    }
};

struct Axis {
    Divisor extent;
    i64 stride;  // in bits, as is every distance here, for the sake of packed formats
    i64 weight;  // what a step along the axis adds to the row-major index
};

// The values [begin, end) of a row are read. Value i lies `start + i * step` bits after `base`.
struct Row {
    const u8* base;
    i64 start, begin, end;
};

// A value's position is `row * length + column`. `axis_count` axes follow this header, innermost first.
struct Layout {
    i64 start, step;
    u64 length, rows;
    i64 first_index;
    i64 band_low, band_high;  // a banded layout keeps band_low <= index on axis 0 - index on axis 1 <= band_high
    Divisor row_threads;
    u8 axis_count;
    u8 row_axes;   // how many axes make up a row
    bool ordered;  // positions are row-major indices
    bool banded;
    bool indirect;  // the address is a table of pointers, indexed by the outermost axis

    const Axis* axes() const { return reinterpret_cast<const Axis*>(this + 1); }

    // Whether all values lie side by side, in whatever order of axes.
    bool is_one_row(const Encoding& encoding) const {
        return rows == 1 && step == encoding.value_bits() && !banded && !indirect;
    }

    Row row(const u8* address, u64 number) const {
        Row row{address, start, 0, i64(length)};
        for (int i = row_axes; i < axis_count; ++i) {
            const bool outermost = i + 1 == axis_count;
            const i64 index = i64(outermost ? number : axes()[i].extent.split(number));
            row.start += index * axes()[i].stride;
            if (indirect && outermost) row.base = reinterpret_cast<const u8* const*>(address)[index];
            if (banded && i == 1) {
                if (index + band_low > 0) row.begin = index + band_low;
                if (index + band_high + 1 < row.end) row.end = index + band_high + 1;
            }
        }
        return row;
    }

    u64 index(u64 position) const {
        i64 index = first_index;
        for (int i = 0; i < axis_count; ++i) index += i64(axes()[i].extent.split(position)) * axes()[i].weight;
        return u64(index);
    }
};

// Reads a value of under 8 bits, and no byte that it does not touch.
inline u32 read_packed(const u8* base, i64 bit, int width) {
    const u8* byte = base + (bit >> 3);
    const int shift = int(bit & 7);
    const u32 both = shift + width > 8 ? byte[0] | u32(byte[1]) << 8 : byte[0];
    return both >> shift & u32(low_bits(width));
}

}  // namespace tensorsan
