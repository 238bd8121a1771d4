#include "sketch_ring.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tensorsan {
namespace {

// More waves of blocks even out the end of a long read, but each block ends with a merge.
constexpr u64 kMostWaves = 16, kFewestTilesInWaves = 32;

u64 div_up(u64 a, u64 b) { return (a + b - 1) / b; }

// Whether the view's start, and every step along the axes from `first` on, is a multiple of so many bits.
bool is_aligned(const OrderedPlan& plan, int first, int bits) {
    u64 all = reinterpret_cast<u64>(plan.address) * 8 + u64(plan.start);
    for (int i = first; i < plan.axis_count; ++i) all |= u64(plan.axes[i].stride);
    return all % u64(bits) == 0;
}

Variant variant_for(const OrderedPlan& plan) {
    const Encoding encoding(plan.code);
    const Axis& inner = plan.axes[0];
    if (!is_plain(encoding) || inner.stride != encoding.width || !is_aligned(plan, 1, 8 * vector_bytes(encoding)))
        return Variant::sketch_gather;
    if (plan.axis_count == 1) return Variant::sketch_dense;
    // The kernel counts octets and vectors in 31 bits.
    u64 span = 0;
    for (int i = 0; i < plan.axis_count; ++i)
        span += u64(std::abs(plan.axes[i].stride)) * (plan.axes[i].extent.value - 1);
    const bool fits = std::max(plan.size / kOctet, span / 8 / u64(vector_bytes(encoding)) + kOctet) >> 31 == 0;
    return fits && inner.extent.value % kOctet == 0 ? Variant::sketch_rows : Variant::sketch_gather;
}

// Distances wrap around in 32 bits, and the sums that the kernel makes of them come out right.
void set_wraps(const OrderedPlan& plan, SketchArgument<kMaxAxes>& argument) {
    const int unit = 8 * vector_bytes(Encoding(plan.code));
    auto extent = [&](int i) { return plan.axes[i].extent.value / (i ? 1 : kOctet); };
    auto step = [&](int i) { return u32(plan.axes[i].stride * (i ? 1 : kOctet) / unit); };
    const int first = extent(0) == 1;
    argument.axis_count = plan.axis_count - first, argument.octet_step = step(first);
    for (int i = first; i + 1 < plan.axis_count; ++i) {
        const u32 shift = 63 - u32(__builtin_clzll(extent(i) - 1));
        const u32 reciprocal = u32(div_up(1ull << (32 + shift), extent(i)));
        argument.wraps[i - first] = {reciprocal, shift, step(i + 1) - u32(extent(i)) * step(i)};
    }
}

// No float32 lies between a floor and this one, so both skip the same values.
double rounded_down(double floor) {
    const float nearest = float(std::min(floor, kSkipFrom));
    return nearest > floor ? std::nextafter(nearest, -HUGE_VALF) : nearest;
}

}  // namespace

SketchJob::SketchJob(const OrderedPlan& plan, double floor)
    : code(plan.code & low_bits(32)), variant(variant_for(plan)) {
    const Encoding encoding(code);
    const bool gathers = variant == Variant::sketch_gather;
    floor = std::max(floor, -kSkipFrom);
    argument.address = plan.address + (gathers ? 0 : plan.start >> 3), argument.start = gathers ? plan.start : 0;
    argument.size = plan.size, argument.floor = needs_float64(encoding) ? floor : rounded_down(floor);
    argument.aligned = is_aligned(plan, 0, encoding.width), argument.axis_count = plan.axis_count;
    if (variant == Variant::sketch_rows) set_wraps(plan, argument);
    else std::copy_n(plan.axes, plan.axis_count, argument.axes);
    u64 groups = div_up(plan.size, kSums);
    argument.slice_groups = {}, argument.slice_bits = 0;
    if (gathers && plan.interleaved) {
        const Axis& axis = plan.axes[plan.interleaved];
        const u64 length = u64(axis.weight) / kSums;
        argument.slice_groups = {length, ~0ull / length};
        while (1u << argument.slice_bits < std::min<u64>(axis.extent.value, kGroupsAtOnce)) ++argument.slice_bits;
        groups = div_up(groups, length << argument.slice_bits) * (length << argument.slice_bits);
    }
    argument.tiles = div_up(groups, kGroupsAtOnce * u64(octets_in_flight(encoding, variant)));
}

SketchRing::SketchRing(Gpu& gpu, SketchSlot* slots, SketchResult* results, u32 capacity)
    : gpu_(gpu), slots_(slots), results_(results), free_(capacity) {
    std::iota(free_.rbegin(), free_.rend(), 0);
}

bool SketchRing::make_room() {
    // Two for each launch catch up with the GPU, and no one call takes long.
    for (int i = 0; i < 2 && !under_way_.empty() && finish(under_way_.front()); ++i) under_way_.pop_front();
    if (free_.empty()) sweep();
    return !free_.empty();
}

u32 SketchRing::launch(SketchJob& job, void* stream) {
    const u32 place = free_.back();
    free_.pop_back();
    std::fill_n(results_[place].words, kSketchWords + 1, kPending);
    job.argument.slot = slots_ + place, job.argument.result = results_ + place;
    const u64 tiles = job.argument.tiles, resident = gpu_.resident_blocks();
    const u64 waves = std::clamp<u64>(tiles / (resident * kFewestTilesInWaves), 1, kMostWaves);
    try {
        gpu_.launch_alone(job.code, job.variant, div_up(tiles, div_up(tiles, resident * waves)), stream, &job.argument);
    } catch (...) {
        free_.push_back(place);
        throw;
    }
    return place;
}

void SketchRing::deliver(u32 place, u64 size, std::shared_ptr<Sketch> destination) {
    destination->skipped = kNotArrived;
    under_way_.push_back({place, size, std::move(destination)});
}

void SketchRing::sweep() {
    const auto finished = [this](const Delivery& delivery) { return finish(delivery); };
    under_way_.erase(std::remove_if(under_way_.begin(), under_way_.end(), finished), under_way_.end());
}

bool SketchRing::finish(const Delivery& delivery) {
    u64 words[kSketchWords + 1];
    for (int i = 0; i <= kSketchWords; ++i)
        if ((words[i] = results_[delivery.place].words[i]) == kPending) return false;
    words[kFingerprint] += (words[kSketchWords] << 32) + fingerprint_of_size(delivery.size);
    memcpy(delivery.destination.get(), words, sizeof(Sketch));
    free_.push_back(delivery.place);
    return true;
}

}  // namespace tensorsan
