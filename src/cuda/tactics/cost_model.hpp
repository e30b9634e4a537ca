#pragma once

#include <cstdint>

#include "cuda/runtime.hpp"
#include "cuda/tactics/geometry.hpp"

namespace garfish::detail::gpu {

/// Microseconds that a chained call should take.
double estimate_us(const KernelTactic& tactic, const PackedLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens);

/// The same for cuBLASLt on a dense or fp8 layer.
double estimate_cublas_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens);

/// The same for dequantizing and then multiplying with cuBLASLt.
double estimate_expanded_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens);

}  // namespace garfish::detail::gpu
