#include "cpu/processor.hpp"

#include <fstream>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace garfish::detail::cpu {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::size_t separator = line.find(": ");
    if (line.starts_with("model name") && separator != std::string::npos) return line.substr(separator + 2);
  }
  return "CPU";
}

#ifdef __x86_64__
bool has_avx2() {
  static const bool answer = [] {
    __builtin_cpu_init();  // A layer may be made before the runtime's own constructors have run.
    unsigned unused = 0;
    unsigned features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);  // Older Clangs have no name for F16C.
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C) != 0;
  }();
  return answer;
}
#endif

InstructionSet instruction_set([[maybe_unused]] bool portable) {
#ifdef __x86_64__
  if (has_avx2() && !portable) return avx2_instructions();
#endif
  return portable_instructions();
}

}  // namespace garfish::detail::cpu
