// Picks the fastest way to a CRC that the processor has, and takes what is left over a byte at a time.
#include "crc.h"

#include <array>
#include <cstring>

#if defined(__aarch64__) && defined(__linux__) && defined(__AARCH64EL__)
#define TENSORSAN_ARM_CRC
#include <sys/auxv.h>
#endif

namespace tensorsan {
namespace {

constexpr std::array<uint32_t, 256> make_table() {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte) table[byte] = product(1u << (31 - 8), byte);
    return table;
}

uint32_t by_table(const uint8_t* data, uint64_t size, uint32_t state) {
    static constexpr auto table = make_table();
    for (uint64_t i = 0; i < size; ++i) state = table[(state ^ data[i]) & 0xFF] ^ state >> 8;
    return state;
}

// Returns how many bytes it took.
uint64_t by_hardware([[maybe_unused]] const uint8_t* data, [[maybe_unused]] uint64_t size,
                     [[maybe_unused]] uint32_t& state, [[maybe_unused]] unsigned widest) {
#if defined(TENSORSAN_X86)
    const bool wide = widest >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
    const uint64_t block = wide ? 128 : 64;
    if (widest < 128 || size < block || !__builtin_cpu_supports("pclmul")) return 0;
    uint8_t folded[128];
    (wide ? fold_256 : fold_128)(data, size / block, state, folded);
    state = by_table(folded, block, 0);
    return size / block * block;
#elif defined(TENSORSAN_ARM_CRC)
    if (!widest || !(getauxval(AT_HWCAP) & HWCAP_CRC32)) return 0;
    uint32_t crc = state;
    for (uint64_t at = 0, word; at + 8 <= size; at += 8) {
        std::memcpy(&word, data + at, 8);
        asm(".arch_extension crc\ncrc32x %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    }
    state = crc;
    return size / 8 * 8;
#else
    return 0;
#endif
}

}  // namespace

uint32_t crc32(const uint8_t* data, uint64_t size, uint32_t crc, unsigned widest) {
    uint32_t state = ~crc;
    const uint64_t done = by_hardware(data, size, state, widest);
    return ~by_table(data + done, size - done, state);
}

uint32_t crc32_combine(uint32_t first, uint32_t second, uint64_t second_size) {
    return product(first, x_to_the(8 * second_size)) ^ second;
}

}  // namespace tensorsan
