#pragma once

#include <cstdint>

#include "cuda/runtime.hpp"
#include "cuda/tactics/routed_geometry.hpp"
#include "weights/experts_layout.hpp"

namespace garfish::detail::gpu {

/// Microseconds that a whole call should take, with the routing of `expected_load`.
double estimate_us(const ExpertsTactic& tactic, const ExpertsLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens);

}  // namespace garfish::detail::gpu
