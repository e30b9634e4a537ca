#pragma once

#include "backend/experts_executor.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

/// The tactics of a layer of experts on the current GPU. The properties outlive them.
Executors list_executors(const GpuProperties& gpu, const ExpertsLayout& layout, const LinearOptions& options);

}  // namespace garfish::detail::gpu
