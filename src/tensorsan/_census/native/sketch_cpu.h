// The sketch of a plan on the CPU.
#pragma once

#include "plan.h"
#include "sketch.h"

namespace tensorsan {

Sketch sketch_on_cpu(const OrderedPlan& plan, double floor);

}  // namespace tensorsan
