#pragma once

#include <string>

#include "cpu/kernel.hpp"

namespace garfish::detail::cpu {

/// Such as "AMD EPYC 7763 64-Core Processor", or just "CPU" where the system does not say.
std::string processor_name();

#ifdef __x86_64__
/// With FMA and F16C.
bool has_avx2();
#endif

/// The fastest that this processor can run, unless `portable`.
InstructionSet instruction_set(bool portable);

}  // namespace garfish::detail::cpu
