// The CPU kernel, in the compiler's portable vectors. It is compiled once for each instruction set.
#include "cpu_kernel.h"

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "vector_width.h"

namespace tensorsan::INSTRUCTION_SET {
namespace {

constexpr int kUnroll = 4;
constexpr u64 kStepBytes = kUnroll * kVectorBytes;
// Counters are as wide as the values, so a block ends before one of 8 bits can wrap.
constexpr u64 kBlockBytes = 60 * kStepBytes;
// The best distances on a Xeon with AVX-512, and on an EPYC without. There, reaching too far costs up to a fifth
// of the speed, and sooner in the lighter loop.
constexpr u64 kCountPrefetchBytes = kVectorBytes == 64 ? 4096 : 1024;
constexpr u64 kVerdictPrefetchBytes = kVectorBytes == 64 ? 4096 : 512;
// Recent Xeons read memory faster if its lines are first brought to L2, from much further ahead.
constexpr u64 kFarPrefetchBytes = 16384;

typedef u64 Wide __attribute__((vector_size(kVectorBytes)));

enum class Family { real, complex, negative_zero_is_nan, signed_integer, unsigned_integer };

// `Lane` is signed wherever magnitudes leave the top bit clear: before AVX-512, only signed comparisons exist.
template <class Lane, Family family>
class Kernel {
    typedef Lane Vector __attribute__((vector_size(kVectorBytes)));
    static constexpr int kLanes = kVectorBytes / sizeof(Lane);
    static constexpr int kParts = family == Family::complex ? 2 : 1;
    static constexpr bool kInteger = family >= Family::signed_integer;

    struct Counter {
        typedef std::make_unsigned_t<Lane> Lanes __attribute__((vector_size(kVectorBytes)));
        Lanes lanes{};

        // A comparison gives -1 where it holds.
        void add(Vector mask) { lanes -= Lanes(mask); }
        Wide bits() const { return Wide(lanes); }
    };

    struct Block {
        Counter zero, tiny, at_max, nan, posinf, neginf;
        Vector peak{}, alarm{};
    };

  public:
    explicit Kernel(const Encoding& encoding)
        : mask_(all(kInteger ? low_bits(encoding.width) : encoding.magnitude_mask())),
          sign_(all(encoding.sign_bit())),
          min_normal_(all(encoding.min_normal())),
          max_(all(encoding.max_finite())),
          nan_above_(encoding.kind == Kind::ieee ? all(encoding.infinity()) : max_),
          first_bad_only_(encoding.first_bad_only) {
        for (int lane = 0; encoding.negated && lane < kLanes; ++lane)
            if (encoding.negated >> lane % kParts & 1) negated_[lane] = sign_[lane];
    }

    void run(const u8* data, u64 bytes, u64* words, Locator& locator) {
        from_memory_ = bytes >= kBeyondL2Bytes;
        // A load that straddles two cache lines costs two, so a long read starts with a short step to a boundary.
        const u64 head = -std::uintptr_t(data) % kVectorBytes;
        u64 size = bytes > kBlockBytes && head % (sizeof(Lane) * kParts) == 0 ? head : 0, lanes = 0;
        for (u64 done = 0; done < bytes; done += size, size = 0) {
            const u64 left = bytes - done;
            if (!size) size = left > kBlockBytes ? kBlockBytes : left < kStepBytes ? left : left - left % kStepBytes;
            u8 padded[kStepBytes];
            const bool partial = size < kStepBytes;
            if (partial) std::memcpy(std::memset(padded, 0, kStepBytes), data + done, size);
            if (add(partial ? padded : data + done, partial ? kStepBytes : size)) locator.search(done, size);
            lanes += (partial ? kStepBytes : size) / sizeof(Lane);
        }
        const u64 zeros = total(zero_);
        words[kNonzero] += (lanes - zeros) / kParts;
        if (!kInteger) words[kSubnormal] += (total(tiny_) - zeros) / kParts;
        words[kAtMax] += total(at_max_) / kParts;
        words[kNan] += total(nan_) / kParts;
        words[kPosinf] += total(posinf_) / kParts;
        words[kNeginf] += total(neginf_) / kParts;
        Lane peak = 0;
        for (int lane = 0; lane < kLanes; ++lane) peak = peak_[lane] > peak ? peak_[lane] : peak;
        if (u64(peak) > words[kPeak]) words[kPeak] = u64(peak);
    }

  private:
    static Vector all(u64 pattern) { return Vector{} + Lane(pattern); }
    static Vector larger(Vector a, Vector b) { return a > b ? a : b; }

    static Vector load(const u8* data) {
        Vector value;
        std::memcpy(&value, data, kVectorBytes);
        return value;
    }

    // Inlined by force: GCC drops a call that does nothing but prefetch.
    __attribute__((always_inline)) void prefetch(const u8* step, u64 ahead) const {
        const auto at = [step](u64 offset) { return reinterpret_cast<const void*>(std::uintptr_t(step) + offset); };
        for (u64 line = 0; line < kStepBytes; line += 64) {
            __builtin_prefetch(at(line + ahead));
            if (kVectorBytes == 64 && from_memory_) __builtin_prefetch(at(line + kFarPrefetchBytes), 0, 2);
        }
    }

    static u64 total(Wide sums) {
        u64 sum = 0;
        for (int i = 0; i < kVectorBytes / 8; ++i) sum += sums[i];
        return sum;
    }

    static bool any(Wide lanes) {
        u64 bits = 0;
        for (int i = 0; i < kVectorBytes / 8; ++i) bits |= lanes[i];
        return bits;
    }

    static Wide widen(Counter counter) {
        Wide sums = counter.bits();
        if (sizeof(Lane) <= 1) sums = (sums & 0x00ff00ff00ff00ff) + (sums >> 8 & 0x00ff00ff00ff00ff);
        if (sizeof(Lane) <= 2) sums = (sums + (sums >> 16)) & 0x0000ffff0000ffff;
        if (sizeof(Lane) <= 4) sums = (sums + (sums >> 32)) & 0xffffffff;
        return sums;
    }

    // Both parts of a complex value get the same mask, so its counts come out doubled.
    template <std::size_t... lane>
    static Vector other_part(Vector parts, std::index_sequence<lane...>) {
        return Vector{parts[lane ^ (kParts - 1)]...};
    }
    static Vector either(Vector mask) { return mask | other_part(mask, std::make_index_sequence<kLanes>()); }

    Vector magnitude(Vector value) const {
        if constexpr (family == Family::signed_integer) value = (value & sign_) == 0 ? value : -value;
        return value & mask_;
    }

    // Returns whether the block holds a NaN or an Inf.
    bool add(const u8* data, u64 bytes) {
        if constexpr (std::is_signed_v<Lane> && family != Family::negative_zero_is_nan)
            if (first_bad_only_) return holds_bad(data, bytes);
        Block block;
        // Extremes come in stretches, such as masks, so a block that follows one is not tried the quick way first.
        if (!thorough_) {
            block = scan<false>(data, bytes);
            thorough_ = any(Wide(block.alarm | Vector(block.peak >= max_)));
        }
        bool bad = false;
        if (thorough_) {
            block = scan<true>(data, bytes);
            bad = any(block.nan.bits() | block.posinf.bits() | block.neginf.bits());
            thorough_ = bad || any(block.at_max.bits());
            at_max_ += widen(block.at_max);
            nan_ += widen(block.nan);
            posinf_ += widen(block.posinf);
            neginf_ += widen(block.neginf);
        }
        zero_ += widen(block.zero);
        tiny_ += widen(block.tiny);
        peak_ = larger(peak_, block.peak);
        return bad;
    }

    // Half the work of counting, which shows when the data is in the cache.
    bool holds_bad(const u8* data, u64 bytes) const {
        Vector signs{};
        for (u64 step = 0; step < bytes; step += kStepBytes) {
            prefetch(data + step, kVerdictPrefetchBytes);
#pragma GCC unroll 4
            for (int i = 0; i < kUnroll; ++i) signs |= max_ - magnitude(load(data + step + i * kVectorBytes));
        }
        return any(Wide(signs < 0));
    }

    template <bool thorough>
    Block scan(const u8* data, u64 bytes) const {
        Block block;
        for (u64 step = 0; step < bytes; step += kStepBytes) {
            prefetch(data + step, kCountPrefetchBytes);
            Vector finite[kUnroll];
#pragma GCC unroll 4
            for (int i = 0; i < kUnroll; ++i) finite[i] = count<thorough>(load(data + step + i * kVectorBytes), block);
            block.peak = larger(block.peak, larger(larger(finite[0], finite[1]), larger(finite[2], finite[3])));
        }
        return block;
    }

    // Returns the magnitudes; when thorough, only the finite ones.
    template <bool thorough>
    Vector count(Vector value, Block& block) const {
        const Vector size = magnitude(value);
        if constexpr (family == Family::complex) {
            // One less turns zero into the largest pattern, so the lesser part answers both questions.
            const Vector own = (size - 1) & mask_, other = other_part(own, std::make_index_sequence<kLanes>());
            const Vector lesser = own < other ? own : other;
            block.zero.add(Vector(lesser == mask_));
            block.tiny.add(Vector(((lesser - mask_) & mask_) < min_normal_));
        } else {
            block.zero.add(Vector(size == 0));
            if (!kInteger) block.tiny.add(Vector(size < min_normal_));
        }
        if constexpr (kInteger) {
            if (thorough) block.at_max.add(Vector(size >= max_));
            return size;
        }
        if (thorough) block.at_max.add(either(Vector(size == max_)));
        if constexpr (family == Family::negative_zero_is_nan) {
            if (thorough) block.nan.add(Vector(value == sign_));
            else block.alarm |= Vector(value == sign_);
            return size;
        }
        if (!thorough) return size;
        const Vector bad = Vector(size > max_), nan = either(Vector(size > nan_above_));
        const Vector posinf = either(bad & Vector((value ^ negated_) == size)) & ~nan;
        block.nan.add(nan);
        block.posinf.add(posinf);
        block.neginf.add(either(bad) & ~(nan | posinf));
        return size & ~bad;
    }

    const Vector mask_, sign_, min_normal_, max_, nan_above_;
    const bool first_bad_only_;
    Vector negated_{}, peak_{};
    Wide zero_{}, tiny_{}, at_max_{}, nan_{}, posinf_{}, neginf_{};
    bool from_memory_ = false, thorough_ = false;
};

// Flattened, so that no shared inline function is emitted here with instructions that another CPU lacks.
template <class Lane, Family family>
__attribute__((flatten)) void run(const Encoding& encoding, const u8* data, u64 bytes, u64* words, Locator& locator) {
    Kernel<Lane, family>(encoding).run(data, bytes, words, locator);
}

template <class Lane>
CpuKernel* choose(const Encoding& encoding) {
    using Signed = std::make_signed_t<Lane>;
    if (!encoding.is_float())
        return encoding.is_signed ? run<Lane, Family::signed_integer> : run<Lane, Family::unsigned_integer>;
    if constexpr (sizeof(Lane) == 1) {
        if (!encoding.is_signed) return run<Lane, Family::real>;
        if (encoding.kind == Kind::nan_for_negative_zero) return run<Signed, Family::negative_zero_is_nan>;
    } else {
        if (encoding.parts == 2) return run<Signed, Family::complex>;
    }
    return run<Signed, Family::real>;
}

}  // namespace

void tally(const Encoding& encoding, const u8* data, u64 bytes, u64* words, Locator& locator) {
    CpuKernel* kernel = encoding.width <= 8    ? choose<u8>(encoding)
                        : encoding.width == 16 ? choose<u16>(encoding)
                        : encoding.width == 32 ? choose<u32>(encoding)
                                               : choose<u64>(encoding);
    kernel(encoding, data, bytes, words, locator);
}

}  // namespace tensorsan::INSTRUCTION_SET
