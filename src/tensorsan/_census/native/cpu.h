// The census of a plan on the CPU.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan.h"

namespace tensorsan {

Counts count_on_cpu(const Plan& plan);

// Those that this CPU can run, the best first. The best is in use until `use_instruction_set` names another.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);
enum class InstructionSet { baseline, avx2, avx512 };
InstructionSet instruction_set();

// The most threads that one census may use; 0 means one for each core that the process may run on.
void limit_threads(unsigned count);
unsigned thread_limit();
// Runs `work` on this thread and on up to `threads` - 1 others. They end with it, so a fork has nothing to break.
void run_on_threads(unsigned threads, const std::function<void()>& work);

}  // namespace tensorsan
