#pragma once

#include <cstdint>
#include <initializer_list>

#include "cuda/runtime.hpp"
#include "cuda/tactics/geometry.hpp"

namespace garfish::detail::gpu {

inline constexpr double clocks_per_us = 1750;

/// Limits that overlap, but not perfectly. The higher the power, the nearer this is to the largest.
double soft_maximum(std::initializer_list<double> limits, double power);

/// The work of converting a tile, against that for symmetric int4 and bf16.
double conversion_work(const Kernel& kernel, const Scheme& scheme);

/// Microseconds that a chained call should take.
double estimate_us(const KernelTactic& tactic, const PackedLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens);

/// The same for cuBLASLt on a dense or fp8 layer.
double estimate_cublas_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens);

/// The same for dequantizing and then multiplying with cuBLASLt.
double estimate_expanded_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens);

}  // namespace garfish::detail::gpu
