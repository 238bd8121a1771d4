#include "plan.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <stdexcept>

namespace tensorsan {
namespace {

static_assert(offsetof(Plan, axes) == offsetof(Plan, layout) + sizeof(Layout), "Layout::axes() relies on this");

// Slices interleave if they start within a GPU's sector of each other. Shorter ones stay in the cache anyway.
constexpr i64 kInterleavedBits = 256, kShortestSlice = 64;

i64 bounded(__int128 number) {
    if (number >= __int128(kMaxSize) || number <= -__int128(kMaxSize))
        throw std::invalid_argument("the shape and strides overflow: they describe more memory than can exist");
    return i64(number);
}

i64 product(i64 a, i64 b) { return bounded(__int128(a) * b); }

bool is_empty(const Request& request) {
    const i64 shortest = request.rank ? *std::min_element(request.shape, request.shape + request.rank) : 1;
    if (shortest < 0) throw std::invalid_argument("a shape cannot hold a negative length");
    return shortest == 0;
}

i64 stride_unit(const Encoding& encoding) {
    if (encoding.stride_unit == StrideUnit::elements) return encoding.value_bits();
    return encoding.stride_unit == StrideUnit::bytes ? 8 : 1;
}

// Joins neighbours that continue each other both in memory and in row-major order.
int merge(Axis* axes, int count) {
    int kept = 0;
    for (int i = 0; i < count; ++i) {
        Axis* last = kept ? &axes[kept - 1] : nullptr;
        const i64 extent = last ? i64(last->extent.value) : 0;
        if (last && axes[i].stride == last->stride * extent && axes[i].weight == last->weight * extent)
            last->extent.value *= axes[i].extent.value;
        else axes[kept++] = axes[i];
    }
    return kept;
}

// Puts the matrix axis with the shorter stride first, and returns how many values of one matrix the band keeps.
u64 set_band(const Request& request, Layout& layout, Axis* axes) {
    const i64 reach = i64(std::max(axes[0].extent.value, axes[1].extent.value));
    const i64 low = std::clamp(request.band_low, -reach, reach), high = std::clamp(request.band_high, -reach, reach);
    const bool transposed = std::abs(axes[1].stride) < std::abs(axes[0].stride);
    if (transposed) std::swap(axes[0], axes[1]);
    layout.band_low = transposed ? -high : low;
    layout.band_high = transposed ? -low : high;
    u64 kept = 0;
    for (i64 row = 0; row < i64(axes[1].extent.value); ++row) {
        const i64 end = std::min(i64(axes[0].extent.value), row + layout.band_high + 1);
        kept += u64(std::max(0ll, end - std::max(0ll, row + layout.band_low)));
    }
    return kept;
}

}  // namespace

Plan::Plan(const Request& request)
    : address(reinterpret_cast<const u8*>(request.address)), summary{request.code, 0, 1}, layout{} {
    if (is_empty(request)) return;
    if (!address) throw std::invalid_argument("the address is null, but the shape has elements");
    if (request.rank < 2 * request.banded + request.indirect)
        throw std::invalid_argument("a band needs two axes of its own, and a table of pointers one");
    const Encoding encoding(request.code);
    layout.start = bounded(request.offset);
    layout.banded = request.banded;
    layout.indirect = request.indirect;

    // A band's two axes stay innermost and a table's stays outermost. The others are free to move.
    const int pinned = 2 * request.banded;
    int count = 0;
    i64 weight = 1, span = std::abs(layout.start);
    for (int i = request.rank - 1; i >= int(request.indirect); --i) {
        const i64 last = request.shape[i] - 1;
        Axis axis{{u64(last) + 1, 0}, last ? product(request.strides[i], stride_unit(encoding)) : 0, weight};
        weight = product(weight, last + 1);
        span = bounded(span + __int128(std::abs(axis.stride)) * last);
        if (count >= pinned && axis.stride == 0) {
            summary.repeat *= axis.extent.value;
            continue;
        }
        if (count >= pinned && axis.stride < 0) {
            layout.start += axis.stride * last;
            layout.first_index += axis.weight * last;
            axis = {axis.extent, -axis.stride, -axis.weight};
        }
        int place = count++;
        for (; place > pinned && axes[place - 1].stride > axis.stride; --place) axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    count = pinned + merge(axes + pinned, count - pinned);
    const u64 in_band = request.banded ? set_band(request, layout, axes) : 0;

    layout.step = count ? axes[0].stride : encoding.value_bits();
    layout.length = 1;
    for (; layout.row_axes < (request.banded ? 1 : count); ++layout.row_axes) {
        if (axes[layout.row_axes].stride != layout.step * i64(layout.length)) break;
        layout.length *= axes[layout.row_axes].extent.value;
    }
    if (request.indirect) {
        product(weight, request.shape[0]);
        axes[count++] = {{u64(request.shape[0]), 0}, 0, weight};
    }

    layout.axis_count = u8(count);
    layout.ordered = true;
    u64 positions = 1;
    for (int i = 0; i < count; ++i) {
        layout.ordered &= axes[i].weight == i64(positions);
        positions *= axes[i].extent.value;
        axes[i].extent.reciprocal = ~0ull / axes[i].extent.value;
    }
    layout.rows = positions / layout.length;
    summary.size = request.banded ? layout.rows / axes[1].extent.value * in_band : positions;
}

OrderedPlan::OrderedPlan(const Request& request)
    : address(reinterpret_cast<const u8*>(request.address)), code(request.code) {
    if (is_empty(request)) return;
    if (!address) throw std::invalid_argument("the address is null, but the shape has elements");
    const Encoding encoding(code);
    start = bounded(request.offset);
    i64 weight = 1, span = std::abs(start);
    // Each axis that is kept doubles the size, which overflows before the axes can.
    auto keep = [&](i64 length, i64 stride) {
        axes[axis_count++] = {{u64(length), 0}, stride, weight};
        weight = product(weight, length);
        span = bounded(span + __int128(std::abs(stride)) * (length - 1));
    };
    if (encoding.parts == 2) keep(2, encoding.stored_width());
    for (int i = request.rank - 1; i >= 0; --i)
        if (request.shape[i] > 1) keep(request.shape[i], product(request.strides[i], stride_unit(encoding)));
    if (!axis_count) keep(1, encoding.stored_width());
    size = u64(weight), axis_count = merge(axes, axis_count);

    i64 nearest = kInterleavedBits;
    for (int i = 0; i < axis_count; ++i) {
        axes[i].extent.reciprocal = ~0ull / axes[i].extent.value;
        const i64 distance = std::abs(axes[i].stride);
        if (axes[i].weight >= kShortestSlice && distance && distance < nearest) nearest = distance, interleaved = i;
    }
}

Counts Summary::counts(const u64* words) const {
    const Encoding encoding(code);
    u64 zero = encoding.has_zero() ? size - words[kNonzero] : 0;
    if (encoding.kind == Kind::nan_for_negative_zero) zero -= words[kNan];
    // Without a zero in the format, a peak of 0 is a number, unless nothing was finite.
    const bool any_finite = size > words[kNan] + words[kPosinf] + words[kNeginf];
    return {i64(words[kNan] * repeat),
            i64(words[kPosinf] * repeat),
            i64(words[kNeginf] * repeat),
            i64(zero * repeat),
            i64(words[kSubnormal] * repeat),
            i64(words[kAtMax] * repeat),
            any_finite || words[kPeak] ? encoding.value(words[kPeak]) : 0.0,
            words[kFirst] ? i64(kMaxSize - words[kFirst]) : -1};
}

}  // namespace tensorsan
