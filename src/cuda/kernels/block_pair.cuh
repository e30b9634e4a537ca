#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/shared_memory.cuh"

namespace garfish::detail::gpu {

/// A block pair is a cluster of two blocks with the same tokens and neighbouring channels. The threads that
/// load their activations take turns to multicast a box from L2 into both rings, and each has one of these.
class BlockPair {
 public:
  /// Every thread of both blocks calls this first, so that neither signals a barrier that is not set up.
  static __device__ __forceinline__ void join(const SharedMemory& shared) {
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(&shared.barriers().block_pair, 2);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    meet_cluster();
  }

  /// A whole warp calls this last. It keeps the block alive while its multicasts may still be on their way to
  /// the other.
  static __device__ __forceinline__ void leave() {
    __syncwarp();
    meet_cluster();
  }

  __device__ __forceinline__ explicit BlockPair(const SharedMemory& shared)
      : barrier_(&shared.barriers().block_pair) {}

  /// Signals that this block's stage is empty and its barrier expects the bytes, and waits for the same
  /// signal from the other block.
  __device__ __forceinline__ void wait_for_other() {
    ptx::mbarrier_arrive(barrier_);
    arrive_in_block(cluster_rank() ^ 1, barrier_);
    wait_for_phase(barrier_, parity_);
    parity_ ^= 1;
  }

  /// Multicasts the box to both blocks, if it is this block's turn.
  static __device__ __forceinline__ void copy_in_turn(std::byte* to, const CUtensorMap* map,
                                                      const std::int32_t (&corner)[2],
                                                      std::uint64_t* barrier) {
    constexpr std::uint16_t both_blocks = 0b11;
    if (corner[0] / box_row_bytes % 2 == cluster_rank())
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, map, corner, barrier, both_blocks);
  }

 private:
  /// Threads that have exited count as having arrived.
  static __device__ __forceinline__ void meet_cluster() {
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }

  std::uint64_t* barrier_;
  std::uint32_t parity_ = 0;
};

}  // namespace garfish::detail::gpu
