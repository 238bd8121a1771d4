// What the host and the CUDA sketch kernel agree on: the shape of a launch, its argument and where the result goes.
#pragma once

#include "launch.h"
#include "sketch.h"

namespace tensorsan {

// The places of a Sketch's fields, as 64-bit words.
enum SketchWord { kTotal = kSums, kMagnitude, kSquares, kMaxAbs, kNans, kInfs, kSkipped, kFingerprint, kSketchWords };
static_assert(sizeof(Sketch) == 8 * kSketchWords);

// Device memory in which the blocks of one sketch meet. The last to arrive leaves it zeroed for the next.
struct SketchSlot {
    u64 words[kSketchWords];
    u32 arrivals;
};

// Host memory, in which no finished word is kPending. A fingerprint could be, so each half of it has a word.
struct SketchResult {
    volatile u64 words[kSketchWords + 1];
};

// Float32 holds every value of the other formats exactly.
constexpr bool needs_float64(const Encoding& encoding) { return encoding.width >= (encoding.is_float() ? 64 : 32); }

// A thread loads this many octets before it looks at any. One such round of a block is a tile.
constexpr int octets_in_flight(const Encoding& encoding, Variant variant) {
    return variant == Variant::sketch_gather || encoding.width == 64 ? 2 : 4;
}
constexpr u32 kGroupsAtOnce = kThreads / kOctet;

// The widest load that an octet fills.
constexpr int vector_bytes(const Encoding& encoding) { return encoding.width > 8 ? 16 : 8; }

// The end of an axis, for `sketch_rows`. Each time an octet's number passes it, the octet lies `jump` vectors further
// on. The number is under 2**31, so one multiplication divides it exactly.
struct Wrap {
    u32 reciprocal, shift, jump;

    u32 count_in(u32 number) const { return u32(u64(number) * reciprocal >> 32) >> shift; }
};

// A smaller argument is launched sooner.
constexpr int sketch_capacity(Variant variant) {
    return variant == Variant::sketch_dense ? 1 : variant == Variant::sketch_rows ? 16 : kMaxAxes;
}

template <int capacity>
struct SketchArgument {
    const u8* address;
    i64 start;
    u64 size, tiles;
    double floor;  // as a value of the kernel's own float type
    SketchSlot* slot;
    SketchResult* result;
    // For `sketch_gather`: neighbours take the same group of 2**slice_bits slices, each this many groups long.
    Divisor slice_groups;
    int slice_bits;
    bool aligned;  // each value is at a multiple of its width
    int axis_count;
    u32 octet_step;  // in vectors, along the innermost axis
    union {
        Axis axes[capacity];
        Wrap wraps[2 * capacity];  // of all but the outermost
    };
};

}  // namespace tensorsan
