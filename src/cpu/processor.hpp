#pragma once

#include <string>
#include <vector>

#include "cpu/kernel.hpp"

namespace garfish::detail::cpu {

/// Such as "AMD EPYC 7763 64-Core Processor", or just "CPU" where the system does not say.
std::string processor_name();

#ifdef __x86_64__
/// With FMA and F16C.
bool has_avx2();
bool has_avx512();
bool has_avx512_bf16();
/// Whether AMX can multiply bf16. The first call asks Linux to let this process use the tile registers, which
/// it may refuse.
bool has_amx();
/// Whether AVX-512's bf16 dot product does more in a cycle than its FMA in f32. Intel's does half as much.
bool has_fast_bf16_dot();
#endif

/// All that this processor can run, from the portable one to the fastest.
std::vector<InstructionSet> instruction_sets();

/// The fastest that this processor can run, unless `portable`.
InstructionSet instruction_set(bool portable);

}  // namespace garfish::detail::cpu
