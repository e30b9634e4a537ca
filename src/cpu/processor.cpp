#include "cpu/processor.hpp"

#include <fstream>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16");
}

bool has_amx() {
  static const bool answer = [] {
    // Older compilers and kernel headers have no names for these.
    constexpr unsigned amx_bf16 = 1U << 22;
    constexpr long request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM
    constexpr long tile_data = 18;               // XFEATURE_XTILEDATA
    unsigned unused = 0;
    unsigned features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    return has_avx512_bf16() && (features & amx_bf16) != 0 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  }();
  return answer;
}

bool has_fast_bf16_dot() {
  return has_avx512_bf16() && __builtin_cpu_is("amd");
}
#endif

std::vector<InstructionSet> instruction_sets() {
  std::vector sets{portable_instructions()};
#ifdef __x86_64__
  if (has_avx2()) sets.push_back(avx2_instructions());
  if (has_avx512()) sets.push_back(avx512_instructions());
#endif
  return sets;
}

InstructionSet instruction_set(bool portable) {
  return portable ? portable_instructions() : instruction_sets().back();
}

}  // namespace garfish::detail::cpu
