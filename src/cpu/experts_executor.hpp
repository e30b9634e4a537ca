#pragma once

#include "backend/experts_executor.hpp"
#include "cpu/kernel.hpp"

namespace garfish::detail::cpu {

/// One for each kernel that both projections have.
Executors make_experts_executors(const ExpertsLayout& layout, const InstructionSet& instructions);

}  // namespace garfish::detail::cpu
