#pragma once

#include <cstdint>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/shared_memory.cuh"
#include "cuda/ptx/mma.cuh"

namespace garfish::detail::gpu {

/// The reduction of split-K: adds up a patch whose inputs were divided among the blocks of a cluster, among
/// the warps of a block, or both.
///
/// The patch is cut into parcels of one channel tile by a few octets, which the blocks own in turn. Each
/// partial sum of a parcel is written to its owner's shared memory. The owner adds them in a fixed order, so
/// the result has the same bits on every run. Every consumer warp constructs one of these, sends its
/// accumulators, and calls `add_and_store`.
template <int ConsumerWarps, int Octets>
class PartialSums {
 public:
  /// Waits until the whole cluster has left its main loop, since the partial sums overwrite the ring, or
  /// those of the previous patch.
  __device__ __forceinline__ PartialSums(const ProductParams& params, const SharedMemory& shared,
                                         const Patch& patch)
      : params_(params),
        shared_(shared),
        split_(since_hopper ? params.schedule.split : 1),
        parts_(split_ * params.schedule.stage_depth),
        owned_parcels_(
            divide_by_split(patch.channel_tiles.count * tile_parcels + split_ - 1 - cluster_rank())) {
    if (split_ == 1) {
      sync_first_threads<ConsumerWarps * warp_lanes>();
    } else if constexpr (since_hopper) {
      // Only shared memory needs ordering; a releasing arrival would also wait for global memory. The loaders
      // count as arrived once they have exited.
      ptx::fence_sync_restrict(ptx::sem_release, ptx::space_shared, ptx::scope_cluster);
      ptx::barrier_cluster_arrive(ptx::sem_relaxed);
      ptx::barrier_cluster_wait();
    }
  }

  /// `depth` is that of the warp's `WarpShare`.
  __device__ __forceinline__ void send(int tile, int depth, const Accumulator (&sums)[Octets]) const {
#pragma unroll
    for (int first = 0; first < Octets; first += parcel_octets) {
      const int parcel = tile * tile_parcels + first / parcel_octets;
      const int owned = divide_by_split(parcel);
      const int owner = parcel - owned * split_;
      Accumulator* to = part_at(owned, cluster_rank() * params_.schedule.stage_depth + depth);
      if (owner == cluster_rank()) {
#pragma unroll
        for (int octet = 0; octet < parcel_octets; ++octet) to[octet * warp_lanes] = sums[first + octet];
      } else if constexpr (since_hopper) {
#pragma unroll
        for (int octet = 0; octet < parcel_octets; ++octet) {
          send_to_block(owner, to + octet * warp_lanes, sums[first + octet], barrier());
        }
      }
    }
  }

  /// No block can exit while parts are on their way to it, because it waits for them here.
  template <class Store>
  __device__ __forceinline__ void add_and_store(int warp, const Store& store) const {
    wait_for_copies();  // For the `ChannelEpilogue`s, which any warp may read after the barrier.
    if (split_ == 1) {
      sync_first_threads<ConsumerWarps * warp_lanes>();
    } else if constexpr (since_hopper) {
      const int remote_bytes =
          owned_parcels_ * (parts_ - params_.schedule.stage_depth) * parcel_octets * accumulator_bytes;
      __syncwarp();  // A lane may arrive for the stores and copies of its whole warp.
      if (shared_.arrives()) expect_bytes(barrier(), threadIdx.x == 0 ? remote_bytes : 0);
      while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, barrier(), 0)) {
      }
    }
#pragma unroll 1
    for (int owned = warp; owned < owned_parcels_; owned += ConsumerWarps) {
      const int parcel = owned * split_ + cluster_rank();
      Accumulator sums[parcel_octets] = {};
#pragma unroll(parcel_octets == 1 ? 4 : 2)
      for (int part = 0; part < parts_; ++part) {
#pragma unroll
        for (int octet = 0; octet < parcel_octets; ++octet) {
          add(sums[octet], part_at(owned, part)[octet * warp_lanes]);
        }
      }
      store(parcel / tile_parcels, parcel % tile_parcels * parcel_octets, sums);
    }
  }

 private:
  static constexpr int parcel_octets = octets_per_parcel(Octets);
  static constexpr int tile_parcels = Octets / parcel_octets;

  [[nodiscard]] __device__ __forceinline__ int divide_by_split(int value) const {
    return since_hopper ? value * params_.schedule.split_reciprocal >> 16 : value;
  }

  [[nodiscard]] __device__ __forceinline__ std::uint64_t* barrier() const {
    return &shared_.barriers().partial_sums;
  }

  [[nodiscard]] __device__ __forceinline__ Accumulator* part_at(int owned, int part) const {
    return shared_.partial_sums() + (owned * parts_ + part) * parcel_octets * warp_lanes + lane_index();
  }

  const ProductParams& params_;
  const SharedMemory& shared_;
  int split_;
  int parts_;
  int owned_parcels_;
};

/// Every consumer warp calls this with its share. For each parcel, one of the warps calls
/// `store(tile, first_octet, sums)`.
template <int ConsumerWarps, int Tiles, int Octets, class Store>
__device__ __forceinline__ void add_partial_sums(const ProductParams& params, const SharedMemory& shared,
                                                 const Patch& patch, int warp, const WarpShare& share,
                                                 const Accumulator (&accumulators)[Tiles][Octets],
                                                 const Store& store) {
  const PartialSums<ConsumerWarps, Octets> partial_sums(params, shared, patch);
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    if (tile < share.tiles.count)
      partial_sums.send(share.tiles.begin + tile, share.depth, accumulators[tile]);
  }
  partial_sums.add_and_store(warp, store);
}

}  // namespace garfish::detail::gpu
