// What the host and the CUDA kernel agree on: the shape of a launch, its arguments and where results go.
#pragma once

#include "layout.h"

namespace tensorsan {

constexpr u32 kThreads = 256;
// On each multiprocessor. A fourth would leave too few registers, and cost up to a tenth of the speed.
constexpr u32 kResidentBlocks = 3;
// A thread loads this many vectors before it looks at any. One such round of a block is a tile.
constexpr int kLoads = 4;
// Keeps a block's 32-bit counters from wrapping.
constexpr u64 kMaxTilesPerBlock = 1 << 13;

// Six-bit values are spread to a byte each as they are loaded.
constexpr int lane_width(const Encoding& encoding) { return encoding.width == 6 ? 8 : encoding.stored_width(); }
constexpr int vector_values(const Encoding& encoding) { return 128 / (lane_width(encoding) * encoding.parts); }

// Vectors are aligned in memory, so a row may begin this many values into its first one.
inline i64 skew(const Encoding& encoding, const u8* base, i64 start) {
    const u32 bit = (u32(reinterpret_cast<u64>(base)) * 8 + u32(start)) & 127;
    return encoding.width == 6 || bit % encoding.value_bits() ? 0 : bit / encoding.value_bits();
}

constexpr u64 threads_for(const Encoding& encoding, u64 values) {
    const u64 each = u64(kLoads * vector_values(encoding));
    return (values + each - 1) / each;
}

// Device memory in which the blocks of one census meet. The last to arrive leaves it zeroed for the next.
struct Slot {
    u64 words[kFields];
    double bound;  // on the magnitudes, for later proofs; infinite if any value was not finite
    u32 arrivals, replays, faults;
};

// Host memory that the device writes. Each word vouches for itself by not being kPending, which saves a fence.
struct Result {
    volatile u64 words[kFields];
};
constexpr u64 kPending = ~0ull;
// In kNonzero: nothing was read, and kPeak holds a proven bound as a double.
constexpr u64 kProved = kPending - 1;

// A census inside a CUDA graph runs at every replay, so a fault stays until the host has seen it.
struct Replays {
    Result latest, first_fault;
    volatile u32 replays, faults;
};
enum class Watch : u32 { none, non_finite, subnormal_too };

// The tensor need not be read if constant + per_a * A + per_b * B + per_ab * A * B < limit.
struct Proof {
    const double *a, *b;
    double constant, per_a, per_b, per_ab, limit;

    double bound(double a_bound, double b_bound) const {
        return constant + per_a * a_bound + per_b * b_bound + per_ab * a_bound * b_bound;
    }
};

// The argument for one tensor whose values lie side by side in row-major order.
struct Single {
    const u8* address;
    u64 length;
    Slot* slot;
    Result* result;
    Proof proof;
};

struct Entry {
    const u8* address;
    u64 length;
    u32 end_block;
    u16 slot;
    u16 layout;  // its place in the table's words; 0 for values side by side in row-major order
};

// A flag on the GPU, on which later kernels can act with no wait.
struct Alarm {
    float* flag;   // if there is one, it is set to 1 when any value is not finite
    double limit;  // or when a magnitude is above this
};

// The argument for anything else: entries first, then their layouts. Graphs keep it, and no copy precedes a launch.
template <int capacity>
struct Table {
    Slot* slots;
    void* results;  // Result, or Replays when watching
    Alarm alarm;
    Watch watch;
    u32 count;
    Proof proof;
    u64 words[capacity];
};
constexpr int kShortTable = 64, kLongTable = 2032;
// A graph keeps the argument of each of its launches in device memory, and a program may have hundreds of graphs.
constexpr int kGraphTable = 400;

// Each is compiled for one format, on first use.
enum class Variant { single, short_table, long_table, graph_table, sketch_dense, sketch_rows, sketch_gather };

}  // namespace tensorsan
