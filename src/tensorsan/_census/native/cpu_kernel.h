// The CPU kernel's interface: it tallies values that lie side by side, in the machine's byte order.
#pragma once

#include "encoding.h"

namespace tensorsan {

// A shorter read may be in L2 already, where prefetching it there halves the lighter loop's speed.
constexpr u64 kBeyondL2Bytes = 2 << 20;

// Told of each stretch of the data that holds a NaN or an Inf.
struct Locator {
    virtual void search(u64 first_byte, u64 bytes) = 0;
};

// Adds to `words`, all but kFirst. A value of under 8 bits has a byte to itself.
using CpuKernel = void(const Encoding& encoding, const u8* data, u64 bytes, u64* words, Locator& locator);

namespace baseline {
CpuKernel tally;
}
namespace avx2 {
CpuKernel tally;
}
namespace avx512 {
CpuKernel tally;
}

}  // namespace tensorsan
