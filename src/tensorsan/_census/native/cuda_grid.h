// How the blocks of a CUDA kernel wait for the kernel before, and find out which of them finishes last.
#pragma once

#include "encoding.h"

namespace tensorsan {

// From Hopper on, the launch overlaps the end of the kernel before it, whose writes are seen only after this.
inline void wait_for_producer() {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Returns how many came before, and orders memory as a fence on each side would, for less.
inline u32 arrive(u32* arrivals, u32 blocks) {
#ifdef __CUDACC_RTC__
    u32 before;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(arrivals), "r"(blocks - 1) : "memory");
    return before;
#else
    return atomicInc(arrivals, blocks - 1);
#endif
}

}  // namespace tensorsan
