#pragma once

#include <memory>

#include "backend/experts_executor.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

/// Runs dense experts without tensor cores, which take no f32. It is for checking a model, and not for speed.
/// `gpu` outlives it.
std::unique_ptr<const ExpertsExecutor> make_plain_experts(const GpuProperties& gpu,
                                                          const ExpertsLayout& layout);

}  // namespace garfish::detail::gpu
