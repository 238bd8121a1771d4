// The CRC-32 of zip files, by the processor's own instructions. zlib's takes longer than all the rest of a scan.
#pragma once

#include <cstdint>

namespace tensorsan {

// Goes on from the `crc` of the bytes before. `widest` limits the vectors' bits, and 0 leaves the plain table.
uint32_t crc32(const uint8_t* data, uint64_t size, uint32_t crc, unsigned widest);
// The CRC of two stretches of bytes, one after the other, from that of each.
uint32_t crc32_combine(uint32_t first, uint32_t second, uint64_t second_size);

// A polynomial over GF(2) has its x^0 in the top bit, as the CRC does. All arithmetic is modulo the CRC's own.
constexpr uint32_t times_x(uint32_t a) { return a >> 1 ^ (a & 1 ? 0xEDB88320 : 0); }

constexpr uint32_t product(uint32_t a, uint32_t b) {
    uint32_t sum = 0;
    for (; a; a <<= 1, b = times_x(b)) sum ^= a >> 31 ? b : 0;
    return sum;
}

constexpr uint32_t x_to_the(uint64_t exponent) {
    uint32_t power = 1u << 31;
    for (uint32_t square = 1u << 30; exponent; exponent >>= 1, square = product(square, square))
        if (exponent & 1) power = product(power, square);
    return power;
}

// Each shortens `blocks` blocks of four vectors to one with the same remainder. `state` is that of the bytes before.
void fold_128(const uint8_t* data, uint64_t blocks, uint32_t state, uint8_t* folded);
void fold_256(const uint8_t* data, uint64_t blocks, uint32_t state, uint8_t* folded);

}  // namespace tensorsan
