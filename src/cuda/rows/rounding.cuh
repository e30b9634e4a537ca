#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/ptx/control.cuh"
#include "cuda/ptx/pairs.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/rows/row_kernels.hpp"
#include "formats/tile.hpp"

// The steps of rounding activations to FP8.

namespace garfish::detail::gpu {

/// Keeps the largest magnitudes of the low and the high halves. Magnitudes order as their bits do. A NaN
/// wins, but its row is NaN with any scale.
__device__ __forceinline__ std::uint32_t larger_magnitudes(std::uint32_t pair, const uint4& pairs) {
  for (const std::uint32_t more : {pairs.x, pairs.y, pairs.z, pairs.w})
    pair = __vmaxu2(pair, more & 0x7FFF7FFF);
  return pair;
}

__device__ __forceinline__ float largest_in_warp(float magnitude) {
  return float_from_bits(__reduce_max_sync(all_lanes, bits_of(magnitude)));
}

__device__ __forceinline__ float largest_in_block(float magnitude) {
  __shared__ float of_warps[most_row_threads / warp_lanes];
  of_warps[threadIdx.x / warp_lanes] = largest_in_warp(magnitude);
  __syncthreads();  // Each warp reads the magnitudes of all.
  const bool exists = lane_index() < static_cast<int>(blockDim.x) / warp_lanes;
  return largest_in_warp(exists ? of_warps[lane_index()] : 0);
}

class Divisor {
 public:
  __device__ __forceinline__ explicit Divisor(float divisor) : divisor_(divisor), reciprocal_(1 / divisor) {}

  [[nodiscard]] __device__ __forceinline__ float estimate(float value) const { return value * reciprocal_; }

  /// Corrects a finite estimate to the rounded quotient, wherever that matters to e4m3.
  [[nodiscard]] __device__ __forceinline__ float quotient(float value) const {
    return fmaf(fmaf(-estimate(value), divisor_, value), reciprocal_, estimate(value));
  }

 private:
  float divisor_;
  float reciprocal_;
};

/// Two levels, with the first in the low byte.
__device__ __forceinline__ std::uint32_t fp8_pair(float first, float second) {
  if constexpr (!since_hopper) return E4m3::from(first).bits | E4m3::from(second).bits << 8;
  std::uint16_t pair = 0;
  if constexpr (since_hopper)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ float2 fp8_levels(float first, float second) {
  if constexpr (!since_hopper) return {E4m3::from(first).to_float(), E4m3::from(second).to_float()};
  std::uint32_t halves = 0;
  if constexpr (since_hopper)
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(halves)
        : "h"(static_cast<std::uint16_t>(fp8_pair(first, second))));
  return floats_from_pair<Half>(halves);
}

}  // namespace garfish::detail::gpu
