#pragma once

#include <cstdint>
#include <initializer_list>

#include "cuda/runtime.hpp"
#include "cuda/tactics/costs.hpp"
#include "cuda/tactics/geometry.hpp"

namespace garfish::detail::gpu {

inline constexpr double clocks_per_us = 1750;

/// Limits that overlap, but not perfectly. The higher the power, the nearer this is to the largest.
double soft_maximum(std::initializer_list<double> limits, double power);

/// Microseconds that a call of a layer should take in a model, in each way of running it.
struct CostModel {
  const PackedLayout& layout;
  const GpuProperties& gpu;
  const Costs& costs = fitted_costs;

  [[nodiscard]] double kernel_us(const KernelTactic& tactic, std::int64_t tokens) const;
  /// For a dense or fp8 layer.
  [[nodiscard]] double cublas_us(std::int64_t tokens) const;
  /// For dequantizing, and then multiplying with cuBLASLt, which either stores y or leaves sums to finish.
  [[nodiscard]] double expanded_us(std::int64_t tokens, bool stores_y) const;
};

}  // namespace garfish::detail::gpu
