// Shortens a message by carry-less multiplication, and keeps its CRC. Compiled once for each width of vector.
#include <immintrin.h>

#include <cstring>

#include "crc.h"

namespace tensorsan {
namespace {

using Vector = long long __attribute__((vector_size(FOLD_BITS / 8)));

template <int halves>
Vector multiply(Vector a, Vector b) {
#if FOLD_BITS == 256
    return _mm256_clmulepi64_epi128(a, b, halves);
#else
    return _mm_clmulepi64_si128(a, b, halves);
#endif
}

Vector load(const uint8_t* data) {
    Vector vector;
    std::memcpy(&vector, data, sizeof vector);
    return vector;
}

}  // namespace

void FOLD(const uint8_t* data, uint64_t blocks, uint32_t state, uint8_t* folded) {
    // These move the two halves of 128 bits on by one block. A product of reflected numbers is one bit short.
    constexpr uint32_t low = x_to_the(4 * FOLD_BITS + 31), high = x_to_the(4 * FOLD_BITS - 33);
    Vector factors{}, sums[4];
    for (int half = 0; half < FOLD_BITS / 64; ++half) factors[half] = half % 2 ? high : low;
    for (int i = 0; i < 4; ++i) sums[i] = load(data + i * sizeof(Vector));
    sums[0] ^= Vector{state};
    while (--blocks) {
        data += sizeof sums;
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
            sums[i] = multiply<0x00>(sums[i], factors) ^ multiply<0x11>(sums[i], factors) ^
                      load(data + i * sizeof(Vector));
    }
    std::memcpy(folded, sums, sizeof sums);
}

}  // namespace tensorsan
