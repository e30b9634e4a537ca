#pragma once

#include <cstdint>

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"

namespace garfish::detail::gpu {

/// Adds up a patch whose inputs were divided among the blocks of a cluster, among warps of a block, or both.
/// Fragments are dealt out to the blocks in turn. Each part of a fragment is pushed to its owner, which adds
/// them in a fixed order, so the result has the same bits on every run. Every consumer warp makes one of
/// these, sends what it has, and calls `add_and_store`.
template <class Element, int ConsumerWarps>
class PartialSums {
 public:
  /// Waits until the whole cluster has left its main loop, since the parts overwrite the ring.
  __device__ __forceinline__ PartialSums(const ProductParams& params, const Patch& patch, Barriers& barriers,
                                         int parts_per_block)
      : params_(params),
        patch_(patch),
        barrier_(&barriers.partial_sums),
        split_(on_hopper ? params.schedule.split : 1),
        parts_(split_ * parts_per_block),
        first_part_(cluster_rank() * parts_per_block),
        fragments_(patch.channel_tiles.count * patch.octets()) {
    wait_for_copies();  // The epilogues, which any warp may need after the barrier.
    if (split_ == 1) {
      sync_first_threads<ConsumerWarps * warp_lanes>();
    } else if constexpr (on_hopper) {
      if (threadIdx.x == 0) {
        const int owned = quotient(fragments_ + split_ - 1 - cluster_rank(), split_);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier_,
                                       owned * parts_ * sum_fragment_bytes);
      }
      // Only shared memory needs ordering; a releasing arrival would also wait for global memory. The loaders
      // count as arrived once they have exited.
      ptx::fence_sync_restrict(ptx::sem_release, ptx::space_shared, ptx::scope_cluster);
      ptx::barrier_cluster_arrive(ptx::sem_relaxed);
      ptx::barrier_cluster_wait();
    }
  }

  /// `part` counts within the block.
  __device__ __forceinline__ void send(int tile, int octet, int part, const SumFragment& sums) const {
    if (octet >= patch_.octets()) return;
    const int fragment = tile * patch_.octets() + octet;
    if (split_ == 1) {
      *inbox(fragment, part) = sums;
    } else if constexpr (on_hopper) {
      const int slot = quotient(fragment, split_);
      send_to_block(fragment - slot * split_, inbox(slot, first_part_ + part), sums, barrier_);
    }
  }

  /// No block can exit while parts are on their way to it, because it waits for them here.
  __device__ __forceinline__ void add_and_store() const {
    if (split_ == 1) {
      sync_first_threads<ConsumerWarps * warp_lanes>();
    } else if constexpr (on_hopper) {
      while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, barrier_, 0)) {
      }
    }
    for (int slot = warp_index(); slot * split_ + cluster_rank() < fragments_; slot += ConsumerWarps) {
      const int fragment = slot * split_ + cluster_rank();
      const int tile = quotient(fragment, patch_.octets());
      const TileWriter<Element> writer(params_, patch_, tile);
      SumFragment sums = *inbox(slot, 0);
#pragma unroll 4
      for (int part = 1; part < parts_; ++part) {
        const SumFragment more = *inbox(slot, part);
        sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
      }
      writer.store(fragment - tile * patch_.octets(), sums);
    }
  }

 private:
  /// Exact for the few thousand fragments that a patch can have, and far shorter than an integer division.
  static __device__ __forceinline__ int quotient(int value, int divisor) {
    return static_cast<int>(__fdividef(static_cast<float>(value) + 0.5F, static_cast<float>(divisor)));
  }

  [[nodiscard]] __device__ __forceinline__ SumFragment* inbox(int slot, int part) const {
    return reinterpret_cast<SumFragment*>(dynamic_shared()) + (slot * parts_ + part) * warp_lanes +
           lane_index();
  }

  const ProductParams& params_;
  const Patch& patch_;
  std::uint64_t* barrier_;
  int split_;
  int parts_;
  int first_part_;
  int fragments_;
};

}  // namespace garfish::detail::gpu
