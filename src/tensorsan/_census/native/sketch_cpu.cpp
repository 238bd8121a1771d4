// Walks a plan in row-major order, on several threads when it is large, and feeds it to the CPU's sketch kernel.
#include "sketch_cpu.h"

#include <algorithm>
#include <atomic>

#include "cpu.h"
#include "sketch_cpu_kernel.h"

namespace tensorsan {
namespace {

// A thread takes this many values at a time. Starting one takes about as long as sketching a third of them.
constexpr u64 kShareValues = 1 << 18;
constexpr u64 kMostShares = 4096;
// Shorter rows are gathered: a call of the kernel would cost more than copying them.
constexpr u64 kDirectValues = 1024;
// Slices that interleave in memory are gathered a tile at a time, so that a cache line is fetched once.
constexpr u64 kTileSlices = 16, kTileColumns = 256;
constexpr u64 kBufferValues = kTileSlices * kTileColumns;

SketchKernel* kernel_in_use() {
#ifdef TENSORSAN_X86
    if (instruction_set() == InstructionSet::avx512) return avx512::add_to_sketch;
    if (instruction_set() == InstructionSet::avx2) return avx2::add_to_sketch;
#endif
    return baseline::add_to_sketch;
}

template <class Pattern>
class Walker {
  public:
    Walker(const OrderedPlan& plan, double floor, Sketch& sketch)
        : plan_(plan), encoding_(plan.code), inner_(plan.axes[0]), floor_(floor), sketch_(sketch) {}

    // Adds the indices [index, end). Where slices interleave, both are the start of one.
    void walk(u64 index, u64 end) {
        if (plan_.interleaved) return walk_tiles(index, end);
        const bool side_by_side = plain_ && inner_.stride == encoding_.width;
        const bool direct = side_by_side && (plan_.axis_count == 1 || inner_.extent.value >= kDirectValues);
        for (u64 buffered = 0, count; index < end; index += count) {
            u64 row = index;
            const u64 column = inner_.extent.split(row);
            const i64 bit = plan_.start + offset_of(plan_.axes + 1, plan_.axis_count - 1, row) + step(column);
            count = std::min(inner_.extent.value - column, end - index);
            if (direct) {
                add(plan_.address + (bit >> 3), index, count);
                continue;
            }
            count = std::min(count, kBufferValues - buffered);
            if (side_by_side) memcpy(buffer_ + buffered, plan_.address + (bit >> 3), count * sizeof(Pattern));
            else gather(buffer_ + buffered, 1, count, [&](u64 i) { return bit + step(i); }, index, 1);
            buffered += count;
            if (buffered == kBufferValues || index + count == end)
                add(buffer_, index + count - buffered, buffered), buffered = 0;
        }
    }

  private:
    void walk_tiles(u64 index, u64 end) {
        const int split = plan_.interleaved;
        const u64 length = u64(plan_.axes[split].weight);
        for (u64 slice = index / length, slices; slice < end / length; slice += slices) {
            slices = std::min(kTileSlices, end / length - slice);
            i64 starts[kTileSlices];
            for (u64 i = 0; i < slices; ++i)
                starts[i] = plan_.start + offset_of(plan_.axes + split, plan_.axis_count - split, slice + i);
            for (u64 column = 0, columns; column < length; column += columns) {
                columns = std::min(kTileColumns, length - column);
                for (u64 j = 0; j < columns; ++j) {
                    const i64 bit = offset_of(plan_.axes, split, column + j);
                    gather(buffer_ + j, kTileColumns, slices, [&](u64 i) { return starts[i] + bit; }, column + j, 0);
                }
                for (u64 i = 0; i < slices; ++i)
                    add(buffer_ + i * kTileColumns, (slice + i) * length + column, columns);
            }
        }
    }

    // Value i is a real or an imaginary part by the parity of `part + i * part_step`.
    template <class BitOf>
    void gather(Pattern* to, u64 spacing, u64 count, BitOf bit_of, u64 part, u64 part_step) const {
        const u8* base = plan_.address;
        if (plain_)
            for (u64 i = 0; i < count; ++i) memcpy(to + i * spacing, base + (bit_of(i) >> 3), sizeof(Pattern));
        else
            for (u64 i = 0; i < count; ++i)
                to[i * spacing] = Pattern(read_pattern(encoding_, base, bit_of(i), part + i * part_step));
    }

    i64 step(u64 columns) const { return i64(columns) * inner_.stride; }

    void add(const void* patterns, u64 first, u64 count) {
        kernel_(encoding_, static_cast<const u8*>(patterns), first, count, floor_, sketch_);
    }

    const OrderedPlan& plan_;
    const Encoding encoding_;
    const Axis inner_;
    const double floor_;
    Sketch& sketch_;
    const bool plain_ = is_plain(encoding_);
    SketchKernel* const kernel_ = kernel_in_use();
    Pattern buffer_[kBufferValues];
};

Sketch sketch_range(const OrderedPlan& plan, double floor, u64 begin, u64 end) {
    Sketch sketch{};
    switch (Encoding(plan.code).width) {
        case 64: Walker<u64>(plan, floor, sketch).walk(begin, end); break;
        case 32: Walker<u32>(plan, floor, sketch).walk(begin, end); break;
        case 16: Walker<u16>(plan, floor, sketch).walk(begin, end); break;
        default: Walker<u8>(plan, floor, sketch).walk(begin, end);
    }
    return sketch;
}

void merge(Sketch& into, const Sketch& part) {
    for (int i = 0; i < kSums; ++i) into.sums[i] += part.sums[i];
    into.total += part.total, into.magnitude += part.magnitude, into.squares += part.squares;
    into.max_abs = std::max(into.max_abs, part.max_abs);
    into.nan += part.nan, into.inf += part.inf, into.skipped += part.skipped, into.fingerprint += part.fingerprint;
}

// Shares are merged in order, so that not even the last bit depends on the number of threads.
Sketch sketch_in_shares(const OrderedPlan& plan, double floor) {
    const u64 slice = plan.interleaved ? u64(plan.axes[plan.interleaved].weight) : 0;
    const u64 unit = slice ? slice * std::min(kTileSlices, plan.size / slice) : kSums;
    const u64 share = (std::max(kShareValues, plan.size / kMostShares) + unit - 1) / unit * unit;
    std::vector<Sketch> parts((plan.size + share - 1) / share);
    std::atomic<u64> next{0};
    run_on_threads(unsigned(std::min<u64>(plan.size / share, thread_limit())), [&] {
        for (u64 part; (part = next++) < parts.size();)
            parts[part] = sketch_range(plan, floor, part * share, std::min((part + 1) * share, plan.size));
    });
    Sketch sketch{};
    for (const Sketch& part : parts) merge(sketch, part);
    return sketch;
}

}  // namespace

Sketch sketch_on_cpu(const OrderedPlan& plan, double floor) {
    if (!plan.size) return {};
    Sketch sketch =
        plan.size < 2 * kShareValues ? sketch_range(plan, floor, 0, plan.size) : sketch_in_shares(plan, floor);
    sketch.fingerprint += fingerprint_of_size(plan.size);
    return sketch;
}

}  // namespace tensorsan
