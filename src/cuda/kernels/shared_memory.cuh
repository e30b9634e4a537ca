#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>

#include "cuda/kernels/params.hpp"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/warp.cuh"

namespace garfish::detail::gpu {

namespace ptx = ::cuda::ptx;

/// A block's shared memory, as `SharedLayout` describes it.
class SharedMemory {
 public:
  /// Every lane of a warp does this together.
  __device__ __forceinline__ explicit SharedMemory(const SharedLayout& layout) : layout_(layout) {
    extern __shared__ __align__(1024) std::byte memory[];
    // In a cluster this address comes from a special register, which the compiler would read again at each
    // use.
    base_ =
        static_cast<std::byte*>(__cvta_shared_to_generic(__shfl_sync(all_lanes, shared_address(memory), 0)));
  }

  [[nodiscard]] __device__ __forceinline__ const SharedLayout& layout() const { return layout_; }

  [[nodiscard]] __device__ __forceinline__ std::byte* at(int offset) const { return base_ + offset; }

  [[nodiscard]] __device__ __forceinline__ Barriers& barriers() const {
    return *reinterpret_cast<Barriers*>(base_);
  }

  [[nodiscard]] __device__ __forceinline__ std::byte* part_of(const RingRegion& region, int stage,
                                                              int depth) const {
    return base_ + region.offset + depth * region.depth_bytes + stage * region.stage_bytes;
  }

  [[nodiscard]] __device__ __forceinline__ float4* partial_sums() const {
    return reinterpret_cast<float4*>(base_ + ring_offset);
  }

  /// The patch's `ChannelEpilogue`s. Each `float4` holds those of one channel pair.
  [[nodiscard]] __device__ __forceinline__ float4* epilogue_pairs() const {
    return reinterpret_cast<float4*>(base_ + layout_.epilogue_offset);
  }

  /// Whether this lane arrives at barriers on behalf of its consumer warp.
  [[nodiscard]] __device__ __forceinline__ bool arrives() const {
    return lane_index() < layout_.arriving_lanes;
  }

  /// Every thread of the block calls this. The counts are the arrivals that complete each barrier: a loader's
  /// for the weights and for the activations, and every consumer warp's for an empty stage.
  __device__ __forceinline__ void initialize_barriers(int warp, int weight_arrivals, int activation_arrivals,
                                                      int consumer_warps) const {
    const int consumer_arrivals = consumer_warps * layout_.arriving_lanes;
    // A warp initializes only one barrier at a time, even from many lanes, so the warps divide the stages.
    if (lane_index() == 0) {
#pragma unroll 1
      for (int stage = warp; stage < layout_.stages; stage += static_cast<int>(blockDim.x) / warp_lanes) {
        ptx::mbarrier_init(&barriers().weights_landed[stage], weight_arrivals);
        ptx::mbarrier_init(&barriers().activations_landed[stage], activation_arrivals);
        ptx::mbarrier_init(&barriers().empty[stage], consumer_arrivals);
      }
      if (warp == consumer_warps) ptx::mbarrier_init(&barriers().partial_sums, consumer_arrivals);
      // TMA and the cluster's other blocks also signal these.
      if constexpr (since_hopper) ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncthreads();
  }

 private:
  const SharedLayout& layout_;
  std::byte* base_;
};

/// Where the swizzle puts the 16 bytes that would otherwise be at this address in a box.
__device__ __forceinline__ std::uint32_t swizzled(std::uint32_t address) {
  return address ^ (address >> 3 & 0x70);
}

/// Arrives, and has the barrier also wait for this many bytes from asynchronous copies.
__device__ __forceinline__ void expect_bytes(std::uint64_t* barrier, int bytes) {
  if constexpr (since_hopper)
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier, bytes);
}

__device__ __forceinline__ void wait_for_phase(std::uint64_t* barrier, std::uint32_t parity) {
  if constexpr (since_hopper) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
  } else {
    while (!ptx::mbarrier_test_wait_parity(barrier, parity)) {
    }
  }
}

}  // namespace garfish::detail::gpu
