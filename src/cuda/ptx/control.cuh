#pragma once

// Instructions for dependent launch (PDL), barriers and registers that CCCL does not wrap.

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

/// Lets the next kernel start once every block of this one has called it or exited. That kernel must still
/// wait before it reads this one's results.
__device__ __forceinline__ void release_next_kernel() {
  if constexpr (since_hopper) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

/// Prefetches into L2. That is coherent, so this is safe before `wait_for_previous_kernel`.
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

}  // namespace garfish::detail::gpu
