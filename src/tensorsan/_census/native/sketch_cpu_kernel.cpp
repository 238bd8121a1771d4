// The CPU's sketch kernel, all in float64. It is compiled once for each instruction set.
#include "sketch_cpu_kernel.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <type_traits>

#include "vector_width.h"

namespace tensorsan::INSTRUCTION_SET {
namespace {

constexpr int kLanes = kVectorBytes / 8;
constexpr int kPrefetchBytes = 2048;

typedef double Reals __attribute__((vector_size(kVectorBytes)));
typedef u64 Bits __attribute__((vector_size(kVectorBytes)));

template <class Type>
Type load(const void* address) {
    Type loaded;
    memcpy(&loaded, address, sizeof loaded);
    return loaded;
}

// Of the low half of each lane. Compilers do not find this instruction by themselves.
Bits low_products(Bits a, Bits b) {
#if defined(__AVX512BW__)
    return Bits(_mm512_maskz_mul_epu32(0xff, __m512i(a), __m512i(b)));
#elif defined(__AVX2__)
    return Bits(_mm256_mul_epu32(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
    return Bits(_mm_mul_epu32(__m128i(a), __m128i(b)));
#else
    return (a & 0xffffffff) * (b & 0xffffffff);
#endif
}

struct Tables {
    alignas(64) u64 signs[256][kOctet] = {};
    u32 factors[2 * sizeof(u64)] = {1};

    constexpr Tables() {
        for (u64 bits = 0; bits < 256; ++bits)
            for (int i = 0; i < kOctet; ++i) signs[bits][i] = bits >> i << 63;
        for (u32 word = 1; word < 2 * sizeof(u64); ++word) factors[word] = factors[word - 1] * kWordFactor;
    }
};
constexpr Tables kTables;

template <class Pattern, class Decode>
class Kernel {
    static constexpr int kGroupBytes = kSums * sizeof(Pattern), kOctetWords = 2 * sizeof(Pattern);

  public:
    Kernel(Decode decode, double floor, Sketch& sketch) : decode_(decode), floor_(floor), sketch_(sketch) {}

    void add(const u8* data, u64 first, u64 count) {
        while (count) {
            const int begin = int(first % kSums), taken = count < u64(kSums - begin) ? int(count) : kSums - begin;
            u8 padded[kGroupBytes];
            if (taken < kSums) {
                memset(padded, 0, sizeof padded);
                memcpy(padded + begin * sizeof(Pattern), data, taken * sizeof(Pattern));
            }
            for (int line = 0; line < kGroupBytes; line += 64) __builtin_prefetch(data + kPrefetchBytes + line);
            add_group(taken < kSums ? padded : data, GroupHash(first / kSums), begin, begin + taken);
            data += taken * sizeof(Pattern), first += u64(taken), count -= u64(taken);
        }
        for (int lane = 0; lane < kLanes; ++lane) {
            sketch_.total += total_[lane], sketch_.magnitude += magnitude_[lane], sketch_.squares += squares_[lane];
            sketch_.max_abs = peak_[lane] > sketch_.max_abs ? peak_[lane] : sketch_.max_abs;
            sketch_.fingerprint += fingerprint_[lane];
        }
    }

  private:
    // Only the values [begin, end) exist. The other patterns are 0.
    void add_group(const u8* data, GroupHash hash, int begin, int end) {
        alignas(64) double values[kSums];
        for (int i = 0; i < kSums; ++i) values[i] = decode_(load<Pattern>(data + i * sizeof(Pattern)));
        if (end - begin < kSums)
            for (int i = 0; i < kSums; ++i) values[i] = i >= begin && i < end ? values[i] : 0;
        u32 keys[kOctet];
#pragma GCC unroll 1  // which leaves it to the vectoriser
        for (u32 octet = 0; octet < kOctet; ++octet) keys[octet] = hash.key(octet ^ hash.turn());
        add_bits(data, keys);
        if (!add_values(values, keys, hash.turn())) count_skipped(values, end - begin);
    }

    void add_bits(const u8* data, const u32* keys) {
        typedef u32 Words __attribute__((vector_size(kVectorBytes)));
        constexpr int kWords = kVectorBytes / 4;
#pragma GCC unroll 32
        for (int first = 0; first < kGroupBytes / 4; first += kWords) {
            Words key, factor;
#pragma GCC unroll 16
            for (int i = 0; i < kWords; ++i)
                key[i] = keys[(first + i) / kOctetWords], factor[i] = kTables.factors[(first + i) % kOctetWords];
            const Bits words = load<Bits>(data + 4 * first), multipliers = Bits((key | 1) * factor);
            fingerprint_ += low_products(words, multipliers) + low_products(words >> 32, multipliers >> 32);
        }
    }

    // Returns whether all were kept.
    bool add_values(const double* values, const u32* keys, u32 turn) {
        Bits all = ~Bits{};
        Reals total{}, magnitude{}, squares{}, peak = peak_;
#pragma GCC unroll 2
        for (u32 octet = 0; octet < kOctet; ++octet) {
            double* sums = sketch_.sums + kOctet * (octet ^ turn);
            const u64* signs = kTables.signs[keys[octet] >> kFirstSign];
#pragma GCC unroll 4
            for (int i = 0; i < kOctet; i += kLanes) {
                Reals x = load<Reals>(values + kOctet * octet + i);
                const Bits kept = Bits((x < kSkipFrom) & (x > floor_));
                all &= kept, x = Reals(Bits(x) & kept);
                const Reals size = Reals(Bits(x) & low_bits(63));
                total += x, magnitude += size, squares += x * x, peak = peak > size ? peak : size;
                const Reals sum = load<Reals>(sums + i) + Reals(Bits(x) ^ load<Bits>(signs + i));
                memcpy(sums + i, &sum, sizeof sum);
            }
        }
        total_ += total, magnitude_ += magnitude, squares_ += squares, peak_ = peak;
        u64 every = ~0ull;
        for (int lane = 0; lane < kLanes; ++lane) every &= all[lane];
        return every;
    }

    void count_skipped(const double* values, int count) {
        i64 nan = 0, inf = 0, skipped = 0;
        for (int i = 0; i < kSums; ++i) {
            const double x = values[i];
            nan += x != x, inf += __builtin_fabs(x) == __builtin_inf(), skipped += !((x < kSkipFrom) & (x > floor_));
        }
        if (floor_ >= 0) skipped -= kSums - count;  // the padding
        sketch_.nan += nan, sketch_.inf += inf, sketch_.skipped += skipped;
    }

    const Decode decode_;
    const double floor_;
    Sketch& sketch_;
    Reals total_{}, magnitude_{}, squares_{}, peak_{};
    Bits fingerprint_{};
};

template <class Pattern, class Decode>
void run(Decode decode, const u8* data, u64 first, u64 count, double floor, Sketch& sketch) {
    Kernel<Pattern, Decode>(decode, floor, sketch).add(data, first, count);
}

template <class Number, class... Rest>
void run_as(Rest&&... rest) {
    run<Number>([](Number number) { return double(number); }, rest...);
}

template <class Unsigned, class... Rest>
void run_as_integer(const Encoding& encoding, Rest&&... rest) {
    encoding.is_signed ? run_as<std::make_signed_t<Unsigned>>(rest...) : run_as<Unsigned>(rest...);
}

template <class... Rest>
void dispatch(const Encoding& encoding, Rest&&... rest) {
    const int width = encoding.width;
    if (encoding.is_float()) {
        if (width == 64) return run_as<double>(rest...);
        if (width == 32) return run_as<float>(rest...);
        if (width == 16 && encoding.mantissa == 7)
            return run<u16>([](u32 pattern) { return bits_as<float>(pattern << 16); }, rest...);
        return width == 16 ? run<u16>(NarrowFloat(encoding), rest...) : run<u8>(NarrowFloat(encoding), rest...);
    }
    if (encoding.kind == Kind::boolean) return run<u8>([](u8 pattern) { return int(pattern != 0); }, rest...);
    if (width == 64) return run_as_integer<u64>(encoding, rest...);
    if (width == 32) return run_as_integer<u32>(encoding, rest...);
    if (width == 16) return run_as_integer<u16>(encoding, rest...);
    run<u8>([sign = int(encoding.sign_bit())](int pattern) { return (pattern ^ sign) - sign; }, rest...);
}

}  // namespace

// Flattened, since the linker may keep another instruction set's copy of a shared inline function.
__attribute__((flatten)) void add_to_sketch(const Encoding& encoding, const u8* data, u64 first, u64 count,
                                            double floor, Sketch& sketch) {
    dispatch(encoding, data, first, count, floor > -kSkipFrom ? floor : -kSkipFrom, sketch);
}

}  // namespace tensorsan::INSTRUCTION_SET
