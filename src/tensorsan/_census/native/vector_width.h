// The width of the vectors of the instruction set for which a CPU kernel is being compiled.
#pragma once

namespace tensorsan::INSTRUCTION_SET {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

}  // namespace tensorsan::INSTRUCTION_SET
