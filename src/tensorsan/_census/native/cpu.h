// The census of a plan on the CPU.
#pragma once

#include <string>
#include <vector>

#include "plan.h"

namespace tensorsan {

Counts count_on_cpu(const Plan& plan);

// Those that this CPU can run, the best first. The best is in use until `use_instruction_set` names another.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

// The most threads that one census may use; 0 means one for each core that the process may run on.
void limit_threads(unsigned count);
unsigned thread_limit();

}  // namespace tensorsan
