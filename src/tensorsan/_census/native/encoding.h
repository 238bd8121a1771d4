// What a format's bit patterns mean, unpacked from the code that `codes.py` builds. Shared by both kernels.
#pragma once

// NVRTC has no standard headers, and compiles everything here as device code.
#ifndef __CUDACC_RTC__
#include <math.h>
#endif

namespace tensorsan {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// In the order of `formats.Kind`.
enum class Kind { ieee, nan_only, nan_for_negative_zero, finite, integer, boolean };
enum class StrideUnit { elements, bytes, bits };

constexpr u64 low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

struct Encoding {
    int width;  // of a real value, or of one part of a complex one
    int mantissa;
    int bias;
    Kind kind;
    bool is_signed;
    int parts;
    bool packed;
    bool swapped;
    u32 negated;  // bit i: part i is stored with the opposite sign
    StrideUnit stride_unit;
    bool first_bad_only;  // the caller will ignore the other counts

    constexpr explicit Encoding(u64 code)
        : width(code & 127),
          mantissa(code >> 7 & 63),
          bias(code >> 13 & 1023),
          kind(Kind(code >> 23 & 7)),
          is_signed(code >> 26 & 1),
          parts(1 + (code >> 27 & 1)),
          packed(code >> 28 & 1),
          swapped(code >> 29 & 1),
          negated(code >> 30 & 3),
          stride_unit(StrideUnit(code >> 32 & 3)),
          first_bad_only(code >> 34 & 1) {}

    constexpr bool is_float() const { return kind < Kind::integer; }
    constexpr bool can_be_bad() const { return kind < Kind::finite; }
    // A float with no mantissa is a bare power of two, and its lowest pattern is not zero.
    constexpr bool has_zero() const { return !is_float() || mantissa > 0; }
    constexpr int stored_width() const { return packed || width > 8 ? width : 8; }
    constexpr int value_bits() const { return stored_width() * parts; }
    constexpr u64 sign_bit() const { return is_signed ? 1ull << (width - 1) : 0; }
    constexpr u64 magnitude_mask() const { return low_bits(is_signed ? width - 1 : width); }
    constexpr u64 min_normal() const { return 1ull << mantissa; }
    constexpr u64 infinity() const { return magnitude_mask() & ~low_bits(mantissa); }

    constexpr u64 max_finite() const {
        if (kind == Kind::ieee) return infinity() - 1;
        if (kind == Kind::nan_only) return magnitude_mask() - 1;
        return kind == Kind::boolean || width == 1 ? 1 : magnitude_mask();
    }

    constexpr bool is_bad(u64 pattern) const {
        if (kind == Kind::nan_for_negative_zero) return pattern == sign_bit();
        return can_be_bad() && (pattern & magnitude_mask()) > max_finite();
    }

    // The number that a finite magnitude stands for.
    double value(u64 magnitude) const {
        if (!is_float()) return kind == Kind::boolean ? double(magnitude != 0) : double(magnitude);
        const int exponent = int(magnitude >> mantissa);
        if (exponent == 0 && has_zero()) return ldexp(double(magnitude), 1 - bias - mantissa);
        return ldexp(double((magnitude & low_bits(mantissa)) | min_normal()), exponent - bias - mantissa);
    }
};

// The kernels' results, one 64-bit word each. The sums come first, then the two maxima.
// Nonzeros are counted, not zeros, so a partial vector can be padded with zeros.
enum Field { kNonzero, kSubnormal, kAtMax, kNan, kPosinf, kNeginf, kPeak, kFirst, kFields };

// kFirst holds kMaxSize - index, so that it merges as a maximum and starts at zero like every other field.
constexpr u64 kMaxSize = 1ull << 62;
// In kFirst: a table of pointers held a null one.
constexpr u64 kNullPointer = kMaxSize + 2;

}  // namespace tensorsan
