#pragma once

// A thread's place in its warp, and shuffles and reductions over the warp.

namespace garfish::detail::gpu {

inline constexpr unsigned all_lanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() {
  return static_cast<int>(threadIdx.x % 32);
}

/// Tells the compiler that lanes agree on the value, so what follows from it stays in uniform registers.
__device__ __forceinline__ int uniform(int value) {
  return __shfl_sync(all_lanes, value, 0);
}

__device__ __forceinline__ int warp_index() {
  return uniform(static_cast<int>(threadIdx.x / 32));
}

/// An inclusive prefix sum over the warp.
__device__ __forceinline__ int running_sum_in_warp(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(all_lanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

/// Every lane gets the same bits.
__device__ __forceinline__ float sum_in_warp(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
}

/// The maximum within each group of `Lanes` neighbouring lanes.
template <int Lanes>
__device__ __forceinline__ float largest_in_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(all_lanes, value, distance));
  return value;
}

/// Hides a value's origin from the compiler, which would otherwise recompute it in every iteration of a loop.
/// All lanes must call it.
__device__ __forceinline__ int keep_in_register(int value) {
  return __shfl_sync(all_lanes, value, lane_index());
}

}  // namespace garfish::detail::gpu
