#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>

#include "cuda/kernels/params.hpp"
#include "cuda/ptx/control.cuh"

namespace garfish::detail::gpu {

namespace ptx = ::cuda::ptx;

struct Barriers {
  std::uint64_t full[max_stages];
  std::uint64_t empty[max_stages];
  std::uint64_t partial_sums;

  /// Every thread of the block calls this. A stage is full after `loader_arrivals`, and empty after one
  /// arrival from each consumer warp.
  __device__ __forceinline__ void initialize(int loader_arrivals, int consumer_warps) {
    if (threadIdx.x < max_stages) {
      ptx::mbarrier_init(&full[threadIdx.x], loader_arrivals);
      ptx::mbarrier_init(&empty[threadIdx.x], consumer_warps);
      if (threadIdx.x == 0) ptx::mbarrier_init(&partial_sums, 1);
      // The copy engine and the cluster's other blocks also signal these.
      if constexpr (on_hopper) ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncthreads();
  }
};

__device__ __forceinline__ void wait_for_phase(std::uint64_t* barrier, std::uint32_t parity) {
  if constexpr (on_hopper) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
  } else {
    while (!ptx::mbarrier_test_wait_parity(barrier, parity)) {
    }
  }
}

/// The block's dynamic shared memory, aligned for the 128-byte swizzle.
__device__ __forceinline__ std::byte* dynamic_shared() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

/// One warp's place in the ring of stages that loaders fill and consumers drain.
class Ring {
 public:
  __device__ __forceinline__ Ring(Barriers& barriers, const SharedLayout& layout)
      : barriers_(barriers), layout_(layout) {}

  [[nodiscard]] __device__ __forceinline__ int stage() const { return stage_; }
  [[nodiscard]] __device__ __forceinline__ std::uint64_t* full_barrier() const {
    return &barriers_.full[stage_];
  }

  [[nodiscard]] __device__ __forceinline__ std::byte* activations() const {
    return dynamic_shared() + stage_ * layout_.activation_stage_bytes;
  }

  [[nodiscard]] __device__ __forceinline__ std::byte* weights() const {
    return dynamic_shared() + layout_.stages * layout_.activation_stage_bytes +
           stage_ * layout_.weight_stage_bytes;
  }

  /// On the first lap this asks for the phase before the barrier's first, which counts as over.
  __device__ __forceinline__ void wait_until_empty() const {
    wait_for_phase(&barriers_.empty[stage_], parity_ ^ 1);
  }
  __device__ __forceinline__ void wait_until_full() const { wait_for_phase(full_barrier(), parity_); }

  /// A loader's arrival: the stage also waits for this many bytes from the copy engine.
  __device__ __forceinline__ void expect_bytes(int bytes) const {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full_barrier(),
                                   bytes);
  }

  /// A consumer warp has finished reading a stage.
  __device__ __forceinline__ void release(int stage) const {
    // The arrival alone does not order ordinary loads before the copy engine's next write. Without this
    // fence, sums now and then come out wrong under load.
    if constexpr (on_hopper) ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (lane_index() == 0) ptx::mbarrier_arrive(&barriers_.empty[stage]);
  }

  __device__ __forceinline__ void release_unfenced(int stage) const {
    if (lane_index() == 0) ptx::mbarrier_arrive(&barriers_.empty[stage]);
  }

  __device__ __forceinline__ void advance() {
    if (++stage_ == layout_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  Barriers& barriers_;
  const SharedLayout& layout_;
  int stage_ = 0;
  std::uint32_t parity_ = 0;
};

}  // namespace garfish::detail::gpu
