#pragma once

#include "cuda/kernels/ring.cuh"
#include "cuda/ptx/wgmma.cuh"

// What the batch kernel and its main loops agree on.

namespace garfish::detail::gpu {

struct BatchTile {
  int tokens;
  int warpgroups;
  int warp_tiles;
  /// The most that its registers allow. A second block can be of the next kernel.
  int blocks_per_multiprocessor;

  [[nodiscard]] constexpr int octets() const { return tokens / octet_tokens; }
  [[nodiscard]] constexpr int threads() const { return (warpgroups + 1) * 4 * warp_lanes; }
  /// Registers are granted in eights.
  [[nodiscard]] constexpr int launch_registers() const {
    return 65536 / (threads() * blocks_per_multiprocessor) / 8 * 8;
  }
  [[nodiscard]] constexpr int consumer_registers() const {
    constexpr int least_loader_registers = 32;
    return (launch_registers() + (launch_registers() - least_loader_registers) / warpgroups) / 8 * 8;
  }
  [[nodiscard]] constexpr int loader_registers() const {
    return launch_registers() - (consumer_registers() - launch_registers()) * warpgroups;
  }
};

/// A consumer warp's share of each stage. A warp whose tiles lie past the patch multiplies stale bytes,
/// unless its whole warpgroup sits out. They reach only sums that it never stores.
struct WarpShare {
  int row;
  int first_tile;
  LaneOffsets lane = {};
};

template <int Octets>
__device__ __forceinline__ void pin(SumFragment (&sums)[Octets]) {
#pragma unroll
  for (SumFragment& fragment : sums) pin(fragment);
}

}  // namespace garfish::detail::gpu
