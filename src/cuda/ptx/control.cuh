#pragma once

// Instructions that order grids and warps, and that CCCL does not wrap.

namespace garfish::detail::gpu {

/// True in code compiled from `compute_90`, which has TMA, clusters and dependent launch.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
inline constexpr bool since_hopper = true;
#else
inline constexpr bool since_hopper = false;
#endif

/// Blocks until the kernel before this one has finished and its writes are visible. It returns at once in a
/// kernel that was not launched as a dependent, which portable code never is.
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (since_hopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// Lets the next kernel start once every block of this one has said so. It still waits before reading.
__device__ __forceinline__ void release_next_kernel() {
  if constexpr (since_hopper) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

/// Into L2, where it cannot go stale.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A block-wide barrier for the first `Threads` threads alone.
template <int Threads>
__device__ __forceinline__ void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

template <int Registers>
__device__ __forceinline__ void shrink_warpgroup_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void grow_warpgroup_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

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

/// Of the values of this lane and those before it.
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

/// Over each `Lanes` neighbouring lanes.
template <int Lanes>
__device__ __forceinline__ float largest_in_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(all_lanes, value, distance));
  return value;
}

/// Hides where a value came from, so that the compiler cannot work it out again in every turn of a loop.
__device__ __forceinline__ int keep_in_register(int value) {
  return __shfl_sync(all_lanes, value, lane_index());
}

}  // namespace garfish::detail::gpu
