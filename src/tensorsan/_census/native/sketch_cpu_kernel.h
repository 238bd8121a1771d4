// The interface of the CPU's sketch kernel: it takes plain patterns that lie side by side.
#pragma once

#include "sketch.h"

namespace tensorsan {

// Adds `count` patterns, the first of which has the row-major index `first`. One of under 8 bits has a byte to itself.
using SketchKernel = void(const Encoding& encoding, const u8* data, u64 first, u64 count, double floor, Sketch& sketch);

namespace baseline {
SketchKernel add_to_sketch;
}
namespace avx2 {
SketchKernel add_to_sketch;
}
namespace avx512 {
SketchKernel add_to_sketch;
}

}  // namespace tensorsan
