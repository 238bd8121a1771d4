// The CUDA kernel: walks a tensor, merges its threads' tallies and publishes the result to the host.
// Compiled by NVRTC with FORMAT_CODE and VARIANT defined.
#include "cuda_grid.h"
#include "cuda_tally.h"

namespace tensorsan {

constexpr int kValueBits = format().value_bits();
constexpr int kVectorBits = kVectorValues * kValueBits;
constexpr int kVectorAlignment = kVectorBits == 128 ? 128 : 32;
constexpr u32 kWholeWarp = ~0u;

inline bool is_aligned(const u8* base, i64 bit) {
    return !format().swapped && (u32(reinterpret_cast<u64>(base)) * 8 + u32(bit)) % kVectorAlignment == 0;
}

inline Vector load_whole(const u8* address) {
    Vector vector;
    if constexpr (kVectorBits == 128) {
        const uint4 bits = __ldg(reinterpret_cast<const uint4*>(address));
        memcpy(&vector, &bits, sizeof vector);
    } else {
        const u32* words = reinterpret_cast<const u32*>(address);
        const u32 a = __ldg(words), b = __ldg(words + 1), c = __ldg(words + 2);
        const u32 triples[4] = {a, a >> 24 | b << 8, b >> 16 | c << 16, c >> 8};
#pragma unroll
        for (int i = 0; i < kVectorWords; ++i) {
            const u32 x = triples[i];
            vector.words[i] = (x & 0x3f) | (x << 2 & 0x3f00) | (x << 4 & 0x3f0000) | (x << 6 & 0x3f000000);
        }
    }
    return vector;
}

template <bool aligned>
inline Word read_lane(const u8* base, i64 bit) {
    if constexpr (format().packed) return read_packed(base, bit, format().width);
    const u8* bytes = base + (bit >> 3);
    if constexpr (aligned && kLaneWidth == 16) return *reinterpret_cast<const u16*>(bytes);
    if constexpr (aligned && kLaneWidth > 16) return *reinterpret_cast<const Word*>(bytes);
    Word lane = 0;
#pragma unroll
    for (int i = 0; i < kLaneWidth / 8; ++i)
        lane |= Word(bytes[i]) << (format().swapped ? kLaneWidth - 8 - 8 * i : 8 * i);
    return lane;
}

template <bool aligned>
inline Vector gather_lanes(const u8* base, i64 bit, i64 step, int begin, int end) {
    Vector vector = {};
#pragma unroll
    for (int lane = 0; lane < kVectorValues * kParts; ++lane) {
        const int value = lane / kParts;
        const bool wanted = value >= begin && value < end;
        const Word bits = wanted ? read_lane<aligned>(base, bit + value * step + lane % kParts * kLaneWidth) : 0;
        vector.words[lane / kWordLanes] |= bits << lane % kWordLanes * kLaneWidth;
    }
    return vector;
}

// Values [begin, end) of a vector at the edge of a row, or of a strided or misaligned one. The rest are zero.
__noinline__ Vector gather(const u8* base, i64 bit, i64 step, int begin, int end) {
    const bool aligned =
        !format().swapped && ((reinterpret_cast<u64>(base) * 8 + u64(bit)) | u64(step)) % kLaneWidth == 0;
    return kLaneWidth <= 8 || aligned ? gather_lanes<true>(base, bit, step, begin, end)
                                      : gather_lanes<false>(base, bit, step, begin, end);
}

// What one thread reads in one round: kLoads vectors of one row, `spacing` values apart.
struct Share {
    Vector vectors[kLoads];
    i64 position;
    int spacing;
    bool null_pointer;
};

inline u64 own_share(int tile) { return u64(u32(tile)) * kThreads + threadIdx.x; }

// The tiles [begin, end) of one long row, which are whole and aligned, and need no test of any edge.
struct Interior {
    const u8* origin;
    int begin, end;

    Share load(int tile) const {
        const u8* first = origin + (u64(u32(tile)) * kThreads * kLoads + threadIdx.x) * (kVectorBits / 8);
        Share share = {};
#pragma unroll
        for (int i = 0; i < kLoads; ++i) share.vectors[i] = load_whole(first + i * kThreads * (kVectorBits / 8));
        return share;
    }
};

// `one_row` tensors hold their values side by side, though perhaps not in row-major order.
template <bool one_row>
struct Tensor {
    const u8* address;
    u64 length;
    const Layout* layout;  // null if it is one row in row-major order

    bool is_ordered() const { return !layout || layout->ordered; }
    i64 start() const { return layout ? layout->start : 0; }
    u64 row_threads() const {
        return one_row ? threads_for(format(), length + skew(format(), address, start())) : layout->row_threads.value;
    }
    u64 shares() const { return one_row ? row_threads() : row_threads() * layout->rows; }

    Interior interior() const {
        const i64 skewed = skew(format(), address, start()), bit = start() - skewed * kValueBits;
        const u64 tiles = is_aligned(address, bit) ? (length + skewed) / (kThreads * kLoads * kVectorValues) : 0;
        return {address + (bit >> 3), skewed != 0, int(tiles)};
    }

    Share load(u64 number) const {
        const u64 thread = one_row ? number : layout->row_threads.split(number);
        const Row row = one_row ? Row{address, start(), 0, i64(length)} : layout->row(address, number);
        const i64 step = one_row ? kValueBits : layout->step;

        // Up to kThreads neighbours interleave their vectors, so that each load of a warp is coalesced.
        const u64 leader = thread & ~u64(kThreads - 1), left = row_threads() - leader;
        const int spacing = int(left < kThreads ? left : kThreads) * kVectorValues;
        const i64 skewed = step == kValueBits ? skew(format(), row.base, row.start) : 0;
        const i64 column = i64(leader * (kLoads - 1) + thread) * kVectorValues - skewed;
        const i64 bit = row.start + column * step;
        const int begin = one_row && column >= 0 ? 0 : near(row.begin - column),
                  end = one_row || row.base ? near(row.end - column) : 0;
        const bool aligned = step == kValueBits && is_aligned(row.base, bit);

        Share share{{}, (one_row ? 0 : i64(number * length)) + column, spacing, !one_row && !row.base};
        const u8* first = row.base + (bit >> 3);
        auto whole = [&](int at) { return aligned && at >= begin && at + kVectorValues <= end; };
#pragma unroll
        for (int i = 0; i < kLoads; ++i)
            if (whole(i * spacing)) share.vectors[i] = load_whole(first + u32(i * spacing) * kValueBits / 8);
        if (whole(0) && whole((kLoads - 1) * spacing)) return share;
#pragma unroll 1
        for (int i = 0, at = 0; i < kLoads; ++i, at += spacing) {
            if (whole(at) || at >= end || at + kVectorValues <= begin) continue;
            // The edges of many rows are read inline, while the loads above are in flight; a call would wait for them.
            const Vector rest = !one_row && aligned ? gather_lanes<true>(first + u32(at) * kValueBits / 8, 0,
                                                                         kValueBits, begin - at, end - at)
                                                    : gather(row.base, bit + at * step, step, begin - at, end - at);
#pragma unroll
            for (int place = 0; place < kLoads; ++place)
                if (place == i) share.vectors[place] = rest;
        }
        return share;
    }

    static int near(i64 distance) { return u64(distance) < 1 << 20 ? int(distance) : distance < 0 ? 0 : 1 << 20; }
};

// The kFirst word of a share. It loads the share again, which keeps the main loop lean.
template <bool one_row>
inline u64 first_in_share(const Tensor<one_row>& tensor, u64 number) {
    const Share share = tensor.load(number);
    u32 masks[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) masks[i] = bad_values(share.vectors[i]);
    u64 first = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
        for (u32 bad = masks[i]; bad;) {
            const int value = __ffs(bad) - 1;
            u64 position = u64(share.position + i * share.spacing + value);
            if (tensor.is_ordered()) return kMaxSize - position;
            const u64 word = kMaxSize - tensor.layout->index(position);
            first = word > first ? word : first;
            // Indices grow along the rest of the innermost axis, so its other values cannot come first.
            const Axis& inner = tensor.layout->axes()[0];
            const u64 passed = inner.weight > 0 ? inner.extent.value - inner.extent.split(position) : 1;
            bad = value + passed < 32 ? bad & ~0u << (value + passed) : 0;
        }
    }
    return first;
}

// The kFirst word of a thread's shares of the tiles from `earliest` to `latest`, which both hold a NaN or an Inf.
template <bool one_row>
inline u64 locate(const Tensor<one_row>& tensor, i64 earliest, i64 latest, int blocks) {
    // In another order than row-major any of them may come first. But when all is NaN, so is the very first value.
    i64 tile = tensor.is_ordered() ? earliest : earliest - blocks;
    const i64 last = tensor.is_ordered() ? earliest : latest;
    u64 first = 0;
#pragma unroll 1
    for (; tile <= last && first != kMaxSize; tile += blocks) {
        const u64 word = first_in_share(tensor, tile < earliest ? 0 : own_share(int(tile)));
        first = word > first ? word : first;
    }
    return first;
}

// Backwards: the end of a tensor that was just written is still in the cache, and its start is read next.
template <bool one_row>
inline Tally walk(const Tensor<one_row> tensor, int block, int blocks) {
    int tile = int((tensor.shares() - 1) / kThreads) - block, earliest_bad = -1, latest_bad = -1;
    if (tile >= 0 && own_share(tile) >= tensor.shares()) tile -= blocks;
    Tally tally;
    bool null_pointer = false;
    auto add = [&](const Share& share) {
        if (tally.add(share.vectors)) {
            if (earliest_bad < 0) latest_bad = tile;
            earliest_bad = tile;
        }
        tile -= blocks;
    };
    const Interior interior = tensor.interior();
    while (tile >= 0) {
        if (one_row && tile >= interior.begin && tile < interior.end) {
            do add(interior.load(tile));
            while (tile >= interior.begin);
        } else {
            const Share share = tensor.load(own_share(tile));
            null_pointer |= share.null_pointer;
            add(share);
        }
    }
    if (null_pointer) tally.first = kNullPointer;
    else if (earliest_bad >= 0) tally.first = locate(tensor, earliest_bad, latest_bad, blocks);
    return tally;
}

template <bool sum>
inline u32 across_warp(u32 value) {
#if __CUDA_ARCH__ >= 800
    return sum ? __reduce_add_sync(kWholeWarp, value) : __reduce_max_sync(kWholeWarp, value);
#else
    for (int distance = 16; distance; distance /= 2) {
        const u32 other = __shfl_xor_sync(kWholeWarp, value, distance);
        value = sum ? value + other : other > value ? other : value;
    }
    return value;
#endif
}

inline u64 largest_in_warp(u64 value) {
    const u32 high = across_warp<false>(u32(value >> 32));
    return u64(high) << 32 | across_warp<false>(value >> 32 == high ? u32(value) : 0);
}

// In the first warp, lane i returns field i of the block's tally.
inline u64 merge_block(const Tally& tally) {
    __shared__ u64 warps[kThreads / 32][kFields];
    u64 words[kFields];
#pragma unroll
    for (int field = 0; field < kPeak; ++field) words[field] = across_warp<true>(tally.counted(field));
    words[kPeak] = kLaneWidth == 64 ? largest_in_warp(tally.peak()) : across_warp<false>(u32(tally.peak()));
    words[kFirst] = largest_in_warp(tally.first);
    if (threadIdx.x % 32 == 0) {
#pragma unroll
        for (int field = 0; field < kFields; ++field) warps[threadIdx.x / 32][field] = words[field];
    }
    __syncthreads();
    u64 merged = 0;
    if (threadIdx.x < kFields) {
#pragma unroll
        for (u32 warp = 0; warp < kThreads / 32; ++warp) {
            const u64 word = warps[warp][threadIdx.x];
            merged = threadIdx.x < kPeak ? merged + word : word > merged ? word : merged;
        }
    }
    return merged;
}

// Called by the first warp. Returns true in the last block to arrive, whose `word` is then that of the whole tensor.
inline bool merge_grid(u64& word, Slot* slot, u32 blocks) {
    if (blocks == 1) return true;
    const u32 field = threadIdx.x;
    if (word && field < kPeak) atomicAdd(&slot->words[field], word);
    else if (word) atomicMax(&slot->words[field], word);
    __syncwarp();
    if (__shfl_sync(kWholeWarp, field == 0 ? arrive(&slot->arrivals, blocks) : 0, 0) != blocks - 1) return false;
    __syncwarp();
    if (field < kFields) word = atomicExch(&slot->words[field], 0ull);
    return true;
}

struct Destination {
    Slot* slot;
    Result* result;
    u32 blocks;
};

// `destination` is read only after a barrier.
inline void publish(const Tally& tally, const Destination& destination, Watch watch, Alarm alarm = {}) {
    u64 word = merge_block(tally);
    const auto [slot, result, blocks] = destination;
    const u32 field = threadIdx.x;
    if (field >= 32 || !merge_grid(word, slot, blocks)) return;
    const u32 present = __ballot_sync(kWholeWarp, word != 0);
    if (field >= kFields) return;
    const bool bad = present >> kFirst & 1;
    if (field == kPeak) slot->bound = bad ? __longlong_as_double(0x7ffll << 52) : format().value(word);
    if (field == kPeak && alarm.flag && (bad || format().value(word) > alarm.limit)) *alarm.flag = 1;
    // Only the largest uint64 can look pending, and as a double it equals its neighbour.
    result->words[field] = word = word == kPending ? word - 1 : word;
    if (watch == Watch::none) return;
    Replays* replays = reinterpret_cast<Replays*>(result);
    const bool fault = bad || (watch == Watch::subnormal_too && present >> kSubnormal & 1);
    if (fault && replays->first_fault.words[field] == kPending) replays->first_fault.words[field] = word;
    if (field == 0) replays->replays = ++slot->replays;
    if (field == 0 && fault) replays->faults = ++slot->faults;
}

// Publishes the bound instead of a census, if it holds. An infinite A or B makes it infinite or NaN, and it fails.
inline bool proved(const Proof& proof, Slot* slot, Result* result) {
    if (!proof.a && !proof.b) return false;
    const double bound = proof.bound(proof.a ? __ldcg(proof.a) : 0.0, proof.b ? __ldcg(proof.b) : 0.0);
    if (!(bound < proof.limit)) return false;
    if (blockIdx.x == 0 && threadIdx.x < kFields) {
        if (threadIdx.x == 0) slot->bound = bound;
        result->words[threadIdx.x] = threadIdx.x == kNonzero ? kProved : u64(__double_as_longlong(bound));
    }
    return true;
}

inline void run(const Single& single) {
    wait_for_producer();
    if (proved(single.proof, single.slot, single.result)) return;
    const Tally tally = walk(Tensor<true>{single.address, single.length, nullptr}, blockIdx.x, gridDim.x);
    publish(tally, {single.slot, single.result, gridDim.x}, Watch::none);
}

template <int capacity>
inline void run(const Table<capacity>& table) {
    const Entry* entries = reinterpret_cast<const Entry*>(table.words);
    u32 found = 0;
    for (u32 high = table.count - 1; found < high;) {
        const u32 middle = (found + high) / 2;
        if (entries[middle].end_block <= blockIdx.x) found = middle + 1;
        else high = middle;
    }
    const Entry entry = entries[found];
    const u32 first_block = found ? entries[found - 1].end_block : 0;
    const u32 block = blockIdx.x - first_block, blocks = entry.end_block - first_block;
    Slot* slot = table.slots + entry.slot;
    Result* result = table.watch == Watch::none ? static_cast<Result*>(table.results) + entry.slot
                                                : &static_cast<Replays*>(table.results)[entry.slot].latest;
    wait_for_producer();
    if (proved(table.proof, slot, result)) return;
    // Kept out of registers: a single spilled word, written by every thread, costs 4% of the bandwidth.
    __shared__ Destination destination;
    if (threadIdx.x == 0) destination = {slot, result, blocks};
    const Layout* layout = entry.layout ? reinterpret_cast<const Layout*>(table.words + entry.layout) : nullptr;
    const Tally tally = !layout || layout->is_one_row(format())
                            ? walk(Tensor<true>{entry.address, entry.length, layout}, block, blocks)
                            : walk(Tensor<false>{entry.address, entry.length, layout}, block, blocks);
    publish(tally, destination, table.watch, table.alarm);
}

template <Variant variant>
struct ArgumentOf {
    using type = Single;
};
template <>
struct ArgumentOf<Variant::short_table> {
    using type = Table<kShortTable>;
};
template <>
struct ArgumentOf<Variant::long_table> {
    using type = Table<kLongTable>;
};
template <>
struct ArgumentOf<Variant::graph_table> {
    using type = Table<kGraphTable>;
};
using Argument = ArgumentOf<Variant(VARIANT)>::type;

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    tensorsan_census(const __grid_constant__ Argument argument) {
    run(argument);
}

}  // namespace tensorsan
