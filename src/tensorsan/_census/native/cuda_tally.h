// One thread's counts. Values are classified as integers, all the lanes of a word at once.
#pragma once

#include "launch.h"

namespace tensorsan {

// The kernel is compiled for one format, so everything below that depends on it is a constant.
constexpr Encoding format() { return Encoding(FORMAT_CODE); }

constexpr int kLaneWidth = lane_width(format());
constexpr int kParts = format().parts;
constexpr int kVectorValues = vector_values(format());

template <bool wide>
struct WordOf {
    using type = u32;
};
template <>
struct WordOf<true> {
    using type = u64;
};
using Word = WordOf<kLaneWidth == 64>::type;
constexpr int kWordWidth = 8 * sizeof(Word);
constexpr int kWordLanes = kWordWidth / kLaneWidth;
constexpr int kVectorWords = 128 / kWordWidth;

struct alignas(16) Vector {
    Word words[kVectorWords];
};

constexpr Word in_every_lane(u64 pattern) { return Word(pattern * (low_bits(kWordWidth) / low_bits(kLaneWidth))); }

// Flags are the top bit of each lane; a word with one lane has a plain 0 or 1.
using Flags = u32;
constexpr u64 kTop = 1ull << (kLaneWidth - 1);
constexpr Word kTops = in_every_lane(kTop);

// Adding a constant carries into a lane's top bit exactly when the lane reaches the threshold.
template <u64 threshold>
inline Flags at_least(Word size) {
    if constexpr (kWordLanes == 1) return size >= threshold;
    constexpr bool top_is_clear = format().is_float() ? format().magnitude_mask() < kTop : format().width < kLaneWidth;
    if constexpr (top_is_clear) return Flags((size + in_every_lane(kTop - threshold)) & kTops);
    if constexpr (threshold <= kTop) return Flags((((size & ~kTops) + in_every_lane(kTop - threshold)) | size) & kTops);
    return Flags(((size & ~kTops) + in_every_lane(2 * kTop - threshold)) & size & kTops);
}

inline Flags top_bits(Word word) { return Flags(kWordLanes == 1 ? word >> (kWordWidth - 1) : word & kTops); }

// A dot product counts flags at four times the rate of a population count, in units of 128.
constexpr bool kCountsByDot = kLaneWidth == 8 || kLaneWidth == 16;

inline u32 add_bytes(u32 sum, u32 bytes) {
#ifdef __CUDACC_RTC__
    // NVRTC 12.1 and 12.2 declare __dp4a, but cannot link it.
    asm volatile("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(bytes), "r"(0x01010101u), "r"(sum));
    return sum;
#else
    return __dp4a(bytes, 0x01010101u, sum);
#endif
}

inline void count(u32& counter, Flags flags) {
    if constexpr (kCountsByDot) counter = add_bytes(counter, flags);
    else counter += kWordLanes == 1 ? flags : __popc(flags);
}

inline Word magnitude(Word word) {
    constexpr Word mask = in_every_lane(low_bits(format().width));
    if constexpr (format().is_float() || !format().is_signed) return word & in_every_lane(format().magnitude_mask());
    const Word negative = word >> (format().width - 1) & in_every_lane(1);
    return ((word ^ negative * Word(low_bits(format().width))) & mask) + negative;
}

inline Flags bad_lanes(Word word) {
    if constexpr (format().kind == Kind::nan_for_negative_zero) return top_bits(word) & ~at_least<1>(magnitude(word));
    else if constexpr (format().can_be_bad()) return at_least<format().max_finite() + 1>(magnitude(word));
    else return 0;
}

// The largest magnitude. Each lane is shifted to the top of a field in turn; what lies below it cannot matter.
class Peak {
#if __CUDA_ARCH__ >= 900
    static constexpr int kField = kLaneWidth <= 16 ? 16 : kWordWidth;
#else
    static constexpr int kField = kWordWidth;
#endif
    Word fields_ = 0;

    void raise(Word other) {
        if constexpr (kField == 16) fields_ = __vmaxu2(fields_, other);
        else fields_ = other > fields_ ? other : fields_;
    }

  public:
    void add(Word size) {
#pragma unroll
        for (int shift = 0; shift < kField; shift += kLaneWidth) raise(size << shift);
    }
    void add(Peak other) { raise(other.fields_); }

    Word value() const {
        const Word shifted = fields_ << (kWordWidth - kField);
        return (shifted > fields_ ? shifted : fields_) >> (kWordWidth - kLaneWidth);
    }
};

// Words whose lanes line up: the real parts and the imaginary ones, or the same word twice for a real format.
struct Parts {
    Word real, imaginary;
};
constexpr int kVectorGroups = kVectorWords / kParts;

inline Parts parts(const Vector& vector, int group) {
    const Word a = vector.words[group * kParts], b = vector.words[group * kParts + kParts - 1];
    if constexpr (kParts == 2 && kLaneWidth == 16) return {__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632)};
    else return {a, b};
}

// Bit i is set if value i of the vector is not finite.
inline u32 bad_values(const Vector& vector) {
    u32 mask = 0;
#pragma unroll
    for (int group = 0; group < kVectorGroups; ++group) {
        const Parts value = parts(vector, group);
        const Flags bad = bad_lanes(value.real) | bad_lanes(value.imaginary);
#pragma unroll
        for (int lane = 0; lane < kWordLanes; ++lane) {
            const int flag = kWordLanes == 1 ? 0 : (lane + 1) * kLaneWidth - 1;
            mask |= (bad >> flag & 1) << (group * kWordLanes + lane) % 32;
        }
    }
    return mask;
}

class Tally {
  public:
    u64 first = 0;

    // Returns whether the vectors hold a NaN or an Inf. Only those that hold an extreme take a second look.
    bool add(const Vector (&vectors)[kLoads]) {
        constexpr u64 max_finite = format().max_finite();
        Peak peak;
        const u32 nans_before = counters_[kNan];
        for_each(vectors, [&](Parts value) {
            const Word real = magnitude(value.real), imaginary = magnitude(value.imaginary);
            count(counters_[kNonzero], at_least<1>(real | imaginary));
            if constexpr (kCountsNormals) count(counters_[kSubnormal], at_least<format().min_normal()>(real));
            if constexpr (kParts == 2) count(counters_[kSubnormal], subnormal(real) | subnormal(imaginary));
            if constexpr (kNanIsSmall) count(counters_[kNan], bad_lanes(value.real));
            peak.add(real);
            if constexpr (kParts == 2) peak.add(imaginary);
        });
        const bool bad =
            kNanIsSmall ? counters_[kNan] != nans_before : format().can_be_bad() && peak.value() > max_finite;
        if (bad && !kNanIsSmall) {
            peak = Peak();
            look_again(vectors, [&](Parts value) { add_bad(value, peak); });
        }
        if (peak.value() >= max_finite)
            look_again(vectors,
                       [&](Parts value) { count(counters_[kAtMax], at_max(value.real) | at_max(value.imaginary)); });
        peak_.add(peak);
        return bad;
    }

    u32 counted(int field) const {
        const u32 counter =
            kCountsNormals && field == kSubnormal ? counters_[kNonzero] - counters_[field] : counters_[field];
        return kCountsByDot ? counter >> 7 : counter;
    }
    u64 peak() const { return peak_.value(); }

  private:
    // Such a NaN does not show in the peak, so the first look counts it.
    static constexpr bool kNanIsSmall = format().kind == Kind::nan_for_negative_zero;
    // It is cheaper to count the normal values and subtract.
    static constexpr bool kCountsNormals = format().is_float() && format().has_zero() && kParts == 1;

    template <class Bits>
    static Bits opaque(Bits word) {
#ifdef __CUDACC_RTC__
        if constexpr (sizeof word == 4 && kWordLanes > 1) asm volatile("" : "+r"(word));
#endif
        return word;
    }

    // Hides that the words are those of the first look. The compiler would keep its flags for reuse, and spill.
    template <class Function>
    static void look_again(const Vector (&vectors)[kLoads], Function function) {
        for_each(vectors, [&](Parts value) {
            const Word real = opaque(value.real);
            function({real, kParts == 2 ? opaque(value.imaginary) : real});
        });
    }

    template <class Function>
    static void for_each(const Vector (&vectors)[kLoads], Function function) {
#pragma unroll
        for (int i = 0; i < kLoads * kVectorGroups; ++i) function(parts(vectors[i / kVectorGroups], i % kVectorGroups));
    }

    static Flags subnormal(Word size) { return at_least<1>(size) & ~at_least<format().min_normal()>(size); }
    static Flags at_max(Word word) {
        return at_least<format().max_finite()>(magnitude(word)) & ~(kNanIsSmall ? 0 : bad_lanes(word));
    }

    static Word finite_magnitude(Word word) {
        const Flags bad = bad_lanes(word);
        if constexpr (kWordLanes == 1) return bad ? 0 : magnitude(word);
        else return magnitude(word) & ~((Word(bad) >> (kLaneWidth - 1)) * Word(low_bits(kLaneWidth)));
    }

    static Flags positive(Word word, int part) { return top_bits(format().negated >> part & 1 ? word : ~word); }

    void add_bad(Parts value, Peak& peak) {
        const Flags bad_real = bad_lanes(value.real), bad_imaginary = bad_lanes(value.imaginary);
        Flags nan = bad_real | bad_imaginary;
        if constexpr (format().kind == Kind::ieee) {
            constexpr u64 lowest_nan = format().infinity() + 1;
            nan = at_least<lowest_nan>(magnitude(value.real)) | at_least<lowest_nan>(magnitude(value.imaginary));
            const Flags infinite = (bad_real | bad_imaginary) & ~nan;
            const Flags up =
                (bad_real & positive(value.real, 0)) | (bad_imaginary & positive(value.imaginary, kParts - 1));
            count(counters_[kPosinf], infinite & up);
            count(counters_[kNeginf], infinite & ~up);
        }
        count(counters_[kNan], nan);
        peak.add(finite_magnitude(value.real));
        if constexpr (kParts == 2) peak.add(finite_magnitude(value.imaginary));
    }

    u32 counters_[kPeak] = {};
    Peak peak_;
};

}  // namespace tensorsan
