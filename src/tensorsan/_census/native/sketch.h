// What a sketch is: its fields, its hashes, and the numbers that bit patterns stand for. Shared by both sketch kernels.
#pragma once

#include "layout.h"

#ifndef __CUDACC_RTC__
#include <string.h>
#endif

namespace tensorsan {

// In row-major order, eight values make an octet and eight octets a group. A group adds one value to each sum.
constexpr int kOctet = 8, kSums = 64;
// Anything this large is a mask. Squares of what is left cannot overflow a short float32 sum.
constexpr double kSkipFrom = 0x1p60;

// As `SKETCH` in `sketch.py`.
struct Sketch {
    double sums[kSums], total, magnitude, squares, max_abs;
    i64 nan, inf, skipped;
    u64 fingerprint;
};

// Octet i of a group goes to the eight sums of home i ^ turn, in order. So a GPU thread can keep one home in its
// registers and choose which octet to load.
struct GroupHash {
    u32 bits;

    constexpr explicit GroupHash(u64 group) : bits(u32(group) * 0x9e3779b1u + 0x7f4a7c15u) {
        bits = (bits ^ bits >> 15) * 0x85ebca6bu;
    }
    constexpr u32 turn() const { return bits >> 29; }
    // Bit kFirstSign + i is the sign of the octet's value i.
    constexpr u32 key(u32 home) const {
        const u32 mixed = bits + home * 0x27d4eb2fu;
        return (mixed ^ mixed >> 16) * 0x7feb352du;
    }
};
constexpr int kFirstSign = 24;

// The fingerprint adds up each 32-bit word of an octet times `(key | 1) * kWordFactor**word`. That multiplier is odd
// and the product has 64 bits, so no single flip is lost; and a sum of integers is the same in any order.
constexpr u32 kWordFactor = 0x2c1b3c6du;
// Added at the end, since zeros add nothing.
constexpr u64 fingerprint_of_size(u64 size) { return size * 0x9e3779b97f4a7c15ull; }

template <class To, class From>
inline To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Widens a float of up to 16 bits. It has no branch, so that loops over it can be vectorised.
class NarrowFloat {
  public:
    constexpr explicit NarrowFloat(const Encoding& encoding)
        : shift_(23 - encoding.mantissa),
          sign_shift_(32 - encoding.width),
          sign_(u32(encoding.sign_bit())),
          mask_(int(encoding.magnitude_mask())),
          rebias_((127 - encoding.bias) << 23),
          min_normal_(encoding.has_zero() ? int(encoding.min_normal()) : 0),
          max_finite_(int(encoding.max_finite())),
          infinity_(encoding.kind == Kind::ieee ? int(encoding.infinity()) : -1),
          lone_nan_(encoding.kind == Kind::nan_for_negative_zero ? sign_ : ~0u) {}

    float operator()(u32 pattern) const {
        const int magnitude = int(pattern) & mask_, subnormal = -int(magnitude < min_normal_);
        // A subnormal is widened as if it had the leading one, which is then taken off.
        int bits = (magnitude << shift_) + rebias_ + (subnormal & 1 << 23);
        bits = bits ? bits : 1 << 22;  // float8_e8m0fnu's smallest value is subnormal in float32
        bits = bits_as<int>(bits_as<float>(bits) - bits_as<float>(subnormal & (rebias_ + (1 << 23))));
        const int bad = -int((magnitude > max_finite_) | (pattern == lone_nan_));
        bits = (bits & ~bad) | (bad & (magnitude == infinity_ ? 0x7f800000 : 0x7fc00000));
        return bits_as<float>(u32(bits) | (pattern & sign_) << sign_shift_);
    }

  private:
    int shift_, sign_shift_;
    u32 sign_;
    int mask_, rebias_, min_normal_, max_finite_, infinity_;
    u32 lone_nan_;
};

// Whether memory holds the very patterns that are sketched: whole bytes, in the machine's order, with their own sign.
constexpr bool is_plain(const Encoding& encoding) {
    return encoding.width >= 8 && !encoding.swapped && !encoding.negated;
}

// Reads a pattern of any encoding, at any alignment. `index` tells the parts of a complex value apart.
inline u64 read_pattern(const Encoding& encoding, const u8* base, i64 bit, u64 index) {
    const int bytes = (encoding.width + 7) / 8;
    u64 pattern = 0;
    if (encoding.packed) pattern = read_packed(base, bit, encoding.width);
    else
        for (int i = 0; i < bytes; ++i)
            pattern |= u64(base[(bit >> 3) + i]) << 8 * (encoding.swapped ? bytes - 1 - i : i);
    if (encoding.negated >> (index & u64(encoding.parts - 1)) & 1)
        pattern = encoding.is_float() ? pattern ^ encoding.sign_bit() : -pattern;
    return pattern & low_bits(encoding.width);
}

// The distance in bits to a value, from its row-major number over these axes. The innermost comes first.
inline i64 offset_of(const Axis* axes, int count, u64 number) {
    i64 offset = 0;
    for (int i = 0; i + 1 < count; ++i) offset += i64(axes[i].extent.split(number)) * axes[i].stride;
    return count ? offset + i64(number) * axes[count - 1].stride : 0;
}

}  // namespace tensorsan
