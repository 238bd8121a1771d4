// The census as plain functions, for code that is compiled apart and gets their addresses: the PyTorch hook.
#pragma once

#include "plan.h"

namespace tensorsan {

struct View {
    u64 address, code;
    i64 rank;
    const i64 *shape, *strides;
};

// A bound on a tensor's magnitudes, from those of two earlier tickets. -1 stands for none.
struct Claim {
    i64 ticket_a, ticket_b;
    double constant, per_a, per_b, per_ab;
};

// It needs no GIL. False if the view cannot describe memory.
using CountOnCpu = bool (*)(const View* view, Counts* counts);
// Returns the first ticket, or -1 with Python's error set. A claim is for a single view.
using PutInQueue = i64 (*)(void* queue, const View* views, i64 count, u64 stream, const Claim* claim);
// The next result, if it has arrived.
using TakeFromQueue = bool (*)(void* queue, Counts* counts);

}  // namespace tensorsan
