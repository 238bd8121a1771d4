// The CUDA sketch kernel: each thread keeps the eight sums of one home, and loads the octets that go there.
// Compiled by NVRTC with FORMAT_CODE and VARIANT defined.
#include "cuda_grid.h"
#include "sketch_launch.h"

namespace tensorsan {

template <bool first, class First, class Second>
struct Choice {
    using type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
    using type = Second;
};

constexpr Encoding format() { return Encoding(FORMAT_CODE); }
constexpr Variant kVariant = Variant(VARIANT);
constexpr int kWidth = format().width, kBytes = (kWidth + 7) / 8, kOctetWords = 2 * kBytes;
constexpr int kOctets = octets_in_flight(format(), kVariant);

using Real = Choice<needs_float64(format()), double, float>::type;
using Pattern = Choice<(kBytes > 2), Choice<kBytes == 8, u64, u32>::type, Choice<kBytes == 2, u16, u8>::type>::type;
using Argument = SketchArgument<sketch_capacity(kVariant)>;

inline float widen_half(u32 word, int half) {
#ifdef __CUDACC_RTC__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(word >> 16 * half)));
    return wide;
#else
    return NarrowFloat(format())(u16(word >> 16 * half));
#endif
}

struct Octet {
    u32 words[kOctetWords];

    void set(int i, u64 pattern) {
        words[i * kBytes / 4] |= u32(pattern) << i * kBytes % 4 * 8;
        if constexpr (kBytes == 8) words[2 * i + 1] = u32(pattern >> 32);
    }

    Real value(int i) const {
        const u32 word = words[i * kBytes / 4];
        Pattern pattern = Pattern(word >> i * kBytes % 4 * 8);
        if constexpr (kBytes == 8) pattern |= Pattern(u64(words[2 * i + 1]) << 32);
        if constexpr (format().kind == Kind::boolean) return pattern ? 1 : 0;
        else if constexpr (!format().is_float() && !format().is_signed) return Real(pattern);
        else if constexpr (!format().is_float() && kBytes == 8) return Real(i64(pattern));
        else if constexpr (!format().is_float()) return Real(int(u32(pattern) << (32 - kWidth)) >> (32 - kWidth));
        else if constexpr (kBytes >= 4) return bits_as<Real>(pattern);
        else if constexpr (kBytes == 1) return NarrowFloat(format())(pattern);
        else if constexpr (format().mantissa == 7) return bits_as<float>(i % 2 ? word & 0xffff0000 : word << 16);
        else return widen_half(word, i % 2);
    }
};

inline Octet load_whole(const u8* address) {
    using Vector = Choice<kBytes == 1, u64, uint4>::type;
    Vector vectors[sizeof(Octet) / sizeof(Vector)];
#pragma unroll
    for (u32 i = 0; i < sizeof vectors / sizeof(Vector); ++i)
        vectors[i] = __ldg(reinterpret_cast<const Vector*>(address) + i);
    Octet octet;
    memcpy(&octet, vectors, sizeof octet);
    return octet;
}

// The first `count` values of an octet, one at a time. The rest are 0.
inline Octet gather(const Argument& view, u64 first, int count) {
    const Axis& inner = view.axes[0];
    u64 row = first, column = inner.extent.split(row);
    i64 bits[kOctet];
    auto row_start = [&] {
        return kVariant == Variant::sketch_dense ? 0 : view.start + offset_of(view.axes + 1, view.axis_count - 1, row);
    };
    bits[0] = row_start() + i64(column) * inner.stride;
#pragma unroll
    for (int i = 1; i < kOctet; ++i) bits[i] = bits[i - 1] + inner.stride;
    if (kVariant == Variant::sketch_gather && column + kOctet > inner.extent.value) {
#pragma unroll
        for (int i = 1; i < kOctet; ++i) {
            bits[i] = bits[i - 1] + inner.stride;
            if (++column == inner.extent.value) column = 0, ++row, bits[i] = row_start();
        }
    }
    // Nothing between the loads waits for one, so all are in flight together.
    Pattern patterns[kOctet];
    if (kVariant != Variant::sketch_gather || (is_plain(format()) && view.aligned)) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i)
            patterns[i] = i < count ? __ldg(reinterpret_cast<const Pattern*>(view.address + (bits[i] >> 3))) : 0;
    } else {
#pragma unroll
        for (int i = 0; i < kOctet; ++i)
            patterns[i] = i < count ? Pattern(read_pattern(format(), view.address, bits[i], i)) : 0;
    }
    Octet octet = {};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) octet.set(i, patterns[i]);
    return octet;
}

// Turns octets' numbers into their distances in vectors. All go through each axis together, which is read once.
inline void locate_in_rows(const Argument& view, const u64* numbers, u32* offsets) {
    u32 left[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) left[i] = u32(numbers[i]), offsets[i] = left[i] * view.octet_step;
#pragma unroll 1
    for (int axis = 0; axis + 1 < view.axis_count; ++axis) {
        const Wrap wrap = view.wraps[axis];
#pragma unroll
        for (int i = 0; i < kOctets; ++i) left[i] = wrap.count_in(left[i]), offsets[i] += left[i] * wrap.jump;
    }
}

// The group that is read in the nth place. In a transposed view, that puts neighbours in memory side by side.
inline u64 nth_group(const Argument& view, u64 n) {
    if (kVariant != Variant::sketch_gather || !view.slice_bits) return n;
    u64 slices = n >> view.slice_bits;
    const u64 column = view.slice_groups.split(slices);
    return (slices << view.slice_bits | (n & low_bits(view.slice_bits))) * view.slice_groups.value + column;
}

// Of one octet.
struct Moments {
    Real total, magnitude, squares, max_abs;

    explicit Moments(const Real* x) : total(x[0]), magnitude(fabs(x[0])), squares(x[0] * x[0]), max_abs(fabs(x[0])) {
#pragma unroll
        for (int i = 1; i < kOctet; ++i)
            total += x[i], magnitude += fabs(x[i]), squares += x[i] * x[i], max_abs = fmax(max_abs, fabs(x[i]));
    }

    // Whether the squares lost bits in float32, or are 0. Only formats with float32's range get so small.
    bool is_tiny() const { return format().bias == 127 && magnitude < 0x1p-50f && magnitude > 0; }
};

// Sums of one tile, which are short enough for float32. Adding to -0 costs no instruction.
struct Partial {
    Real sums[kOctet] = {-0.0, -0.0, -0.0, -0.0, -0.0, -0.0, -0.0, -0.0};
    Real total = -0.0, magnitude = -0.0, squares = -0.0;
};

struct Tally {
    double sums[kOctet] = {}, total = 0, magnitude = 0, squares = 0;
    Real max_abs = 0;
    u32 nan = 0, inf = 0, skipped = 0;
    u64 fingerprint = 0;

    // The floor is at least -kSkipFrom.
    void add(const Octet& octet, u32 key, int count, Real floor, Partial& partial) {
        u32 multiplier = key | 1;
#pragma unroll
        for (int word = 0; word < kOctetWords; ++word, multiplier *= kWordFactor)
            fingerprint += u64(octet.words[word]) * multiplier;
        Real x[kOctet];
#pragma unroll
        for (int i = 0; i < kOctet; ++i) x[i] = format().has_zero() || i < count ? octet.value(i) : 0;
        Moments moments(x);
        // One comparison clears the whole octet, and fails for a NaN too.
        if (!(moments.magnitude < -floor) || moments.is_tiny()) {
            skip(x, count, floor);
            moments = Moments(x);
            if (moments.is_tiny()) add_tiny_squares(x), moments.squares = 0;
        }
        partial.total += moments.total, partial.magnitude += moments.magnitude, partial.squares += moments.squares;
        max_abs = fmax(max_abs, moments.max_abs);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) partial.sums[i] += key >> (kFirstSign + i) & 1 ? -x[i] : x[i];
    }

    void add(const Partial& partial) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) sums[i] += partial.sums[i];
        total += partial.total, magnitude += partial.magnitude, squares += partial.squares;
    }

  private:
    void add_tiny_squares(const Real* x) {
        Real sum = 0;
#pragma unroll
        for (int i = 0; i < kOctet; ++i) sum += (x[i] * 0x1p100f) * (x[i] * 0x1p100f);
        squares += sum * 0x1p-200;
    }

    void skip(Real* x, int count, Real floor) {
        const Real infinity = bits_as<float>(0x7f800000);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
            const bool kept = x[i] < Real(kSkipFrom) && x[i] > floor;
            nan += x[i] != x[i], inf += fabs(x[i]) == infinity, skipped += !kept && i < count;
            x[i] = kept ? x[i] : 0;
        }
    }
};

template <bool whole>
inline void add_tile(const Argument& view, u64 tile, Tally& tally) {
    const u32 home = threadIdx.x % kOctet;
    u64 numbers[kOctets];
    u32 keys[kOctets], places[kOctets];
    int counts[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
        const u64 group = nth_group(view, (tile * kOctets + i) * kGroupsAtOnce + threadIdx.x / kOctet);
        const GroupHash hash(group);
        keys[i] = hash.key(home), places[i] = threadIdx.x ^ hash.turn();
        numbers[i] = kVariant == Variant::sketch_gather ? group * kOctet | places[i] % kOctet
                                                        : (tile * kOctets + i) * kThreads + places[i];
        const i64 left = i64(view.size - numbers[i] * kOctet);
        counts[i] = whole || left >= kOctet ? kOctet : left > 0 ? int(left) : 0;
    }
    u32 offsets[kOctets];
    if constexpr (kVariant == Variant::sketch_rows) locate_in_rows(view, numbers, offsets);
    const u8* origin = view.address + tile * kOctets * kThreads * sizeof(Octet);
    Octet octets[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
        if constexpr (kVariant == Variant::sketch_rows)
            octets[i] = counts[i] ? load_whole(view.address + i64(int(offsets[i])) * vector_bytes(format())) : Octet{};
        else if constexpr (kVariant == Variant::sketch_dense && whole)
            octets[i] = load_whole(origin + i * kThreads * sizeof(Octet) + places[i] * u32(sizeof(Octet)));
        else octets[i] = gather(view, numbers[i] * kOctet, counts[i]);
    }
    const Real floor = Real(view.floor);
    Partial partial;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) tally.add(octets[i], keys[i], counts[i], floor, partial);
    tally.add(partial);
}

// Backwards: the end of a tensor that was just written is still in the cache, and its start is read next.
inline Tally walk(const Argument& view) {
    Tally tally;
    i64 tile = i64(view.tiles) - 1 - blockIdx.x;
    if constexpr (kVariant == Variant::sketch_gather) {
        for (; tile >= 0; tile -= gridDim.x) add_tile<false>(view, u64(tile), tally);
    } else {
        if (u64(tile + 1) * kThreads * kOctets * kOctet > view.size)
            add_tile<false>(view, u64(tile), tally), tile -= gridDim.x;
        for (; tile >= 0; tile -= gridDim.x) add_tile<true>(view, u64(tile), tally);
    }
    return tally;
}

// As a tree, whose steps wait less for each other than a chain's.
template <int count, class Number, class Join>
inline Number fold(const u64* words, int spacing, Join join) {
    if constexpr (count == 1) return bits_as<Number>(*words);
    else
        return join(fold<count / 2, Number>(words, spacing, join),
                    fold<count / 2, Number>(words + count / 2 * spacing, spacing, join));
}

// Doubles that are not negative are ordered as their bits are.
template <int count>
inline u64 join(int field, const u64* words, int spacing) {
    const auto sum = [](auto a, auto b) { return a + b; };
    if (field < kMaxAbs) return bits_as<u64>(fold<count, double>(words, spacing, sum));
    if (field > kMaxAbs) return fold<count, u64>(words, spacing, sum);
    return fold<count, u64>(words, spacing, [](u64 a, u64 b) { return a > b ? a : b; });
}

// Thread i returns word i of the block's sketch.
inline u64 merge_block(const Tally& tally) {
    constexpr int kScalars = kSketchWords - kSums;
    // The padding keeps the rows' columns in different banks.
    __shared__ u64 rows[kOctet + kScalars][kThreads + kOctet], homes[kScalars][kOctet];
    const u64 scalars[kScalars] = {bits_as<u64>(tally.total),
                                   bits_as<u64>(tally.magnitude),
                                   bits_as<u64>(tally.squares),
                                   bits_as<u64>(double(tally.max_abs)),
                                   tally.nan,
                                   tally.inf,
                                   tally.skipped,
                                   tally.fingerprint};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) rows[i][threadIdx.x] = bits_as<u64>(tally.sums[i]);
#pragma unroll
    for (int i = 0; i < kScalars; ++i) rows[kOctet + i][threadIdx.x] = scalars[i];
    __syncthreads();
    const int thread = int(threadIdx.x), high = thread / kOctet, low = thread % kOctet;
    u64 word = 0;
    if (thread < kSums) word = join<kGroupsAtOnce>(0, &rows[low][high], kOctet);
    else if (high < kOctet + kScalars)
        homes[high - kOctet][low] = join<kGroupsAtOnce>(kSums + high - kOctet, &rows[high][low], kOctet);
    __syncthreads();
    return thread >= kSums && thread < kSketchWords ? join<kOctet>(thread, homes[thread - kSums], 1) : word;
}

// Returns true in the last block to arrive, whose `word` is then that of the whole tensor.
inline bool merge_grid(u64& word, SketchSlot* slot) {
    if (gridDim.x == 1) return true;
    const u32 field = threadIdx.x;
    if (word && field < kMaxAbs) atomicAdd(reinterpret_cast<double*>(&slot->words[field]), bits_as<double>(word));
    else if (word && field == kMaxAbs) atomicMax(&slot->words[field], word);
    else if (word) atomicAdd(&slot->words[field], word);
    __shared__ bool last;
    __syncthreads();
    if (field == 0) last = arrive(&slot->arrivals, gridDim.x) == gridDim.x - 1;
    __syncthreads();
    if (last && field < kSketchWords) word = atomicExch(&slot->words[field], 0ull);
    return last;
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    tensorsan_sketch(const __grid_constant__ Argument view) {
    wait_for_producer();
    u64 word = merge_block(walk(view));
    if (!merge_grid(word, view.slot) || threadIdx.x >= kSketchWords) return;
    if (threadIdx.x == kFingerprint) view.result->words[kSketchWords] = word >> 32, word = u32(word);
    view.result->words[threadIdx.x] = word;
}

}  // namespace tensorsan
