#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/kernels/batch_tile.cuh"
#include "cuda/kernels/readers.cuh"

namespace garfish::detail::gpu {

/// The batch kernel's main loop for 16-bit activations. Weights are scaled as they are converted, so tensor
/// cores add straight to the sums, and one burst is converted while the one before is multiplied.
template <class Format, class Element, RecordKind Records, BatchTile Tile>
class WideLoop {
 public:
  static constexpr InputKind input = InputKind::wide;
  using Sums = SumFragment[Tile.warp_tiles][Tile.octets()];

  __device__ __forceinline__ WideLoop(const ProductParams& params, const WarpShare& share)
      : params_(params), share_(share) {}

  __device__ __forceinline__ void multiply(Sums& sums, Ring& ring, int input_tiles) {
    // Zero points are common enough for a loop of their own, though not for kernels of their own.
    if constexpr (std::is_same_v<Format, Int4> && Records == coarse_records) {
      if (params_.weights.zero_kind == ZeroKind::point) {
        WideLoop<Format, Element, point_records, Tile>(params_, share_).multiply(sums, ring, input_tiles);
        return;
      }
    }
    // Releasing a stage needs no fence here. Every load from it has fed a product that has finished.
    std::uint64_t* previous_stage = ring.empty_barrier();
    bool releases = false;
    pin_all(sums);
#pragma unroll 1
    for (int left = input_tiles; left > share_.row; left -= params_.schedule.stage_rows, ring.advance()) {
      ring.wait_for_weights();
      fetch(ring, 0);
      ring.wait_for_activations();
#pragma unroll
      for (int step = 0; step < tile_steps; step += burst_steps) {
        start_burst(sums, ring, step);
        // The burst before is over: its registers are free, and so is its stage if it was that stage's last.
        wgmma_wait<1>();
        if (step == 0 && releases) ptx::mbarrier_arrive(previous_stage);
      }
      previous_stage = ring.empty_barrier();
      releases = ring.shared().arrives();
    }
    wgmma_wait<0>();
    pin_all(sums);
    if (releases) ptx::mbarrier_arrive(previous_stage);
  }

 private:
  static constexpr int warp_tiles = Tile.warp_tiles;
  static constexpr bool is_slow_to_convert =
      std::is_same_v<Format, Int4> && Records != fine_records && (Records.points || is_half<Element>);
  /// Steps converted at a time. Two such bursts are in registers. Where converting takes longer than
  /// multiplying, shorter ones overlap the two better.
  static constexpr int burst_steps = is_slow_to_convert && Tile.tokens <= 64 ? 2 : 4;

  static __device__ __forceinline__ void pin_all(Sums& sums) {
#pragma unroll
    for (auto& tile_sums : sums) pin(tile_sums);
  }

  __device__ __forceinline__ void fetch(const Ring& ring, int step) {
#pragma unroll
    for (int tile = 0; tile < warp_tiles; ++tile) {
      readers_[tile].fetch(params_.weights, share_.lane,
                           ring.tile(params_.weights, share_.row, share_.first_tile + tile), step);
    }
  }

  /// Converts a burst of steps, the first of which is fetched already, and starts its products.
  __device__ __forceinline__ void start_burst(Sums& sums, const Ring& ring, int first_step) {
    WeightFragment fragments[burst_steps][warp_tiles];
#pragma unroll
    for (int step = 0; step < burst_steps; ++step) {
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) {
        fragments[step][tile] = readers_[tile].rounded_weights(first_step + step);
        pin(fragments[step][tile]);
      }
      if (first_step + step + 1 < tile_steps) fetch(ring, first_step + step + 1);
    }
    const std::uint64_t activations = swizzled_tile_descriptor(ring.activations(share_.row));
    wgmma_fence();
#pragma unroll
    for (int step = first_step; step < first_step + burst_steps; ++step) {
      const int offset = step / box_steps * Tile.tokens * box_row_bytes + step % box_steps * step_bytes;
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) {
        wgmma<Element>(sums[tile], fragments[step - first_step][tile],
                       advance_descriptor(activations, offset));
      }
    }
    wgmma_commit();
  }

  const ProductParams& params_;
  const WarpShare& share_;
  TileReader<Format, Element, Records> readers_[warp_tiles];
};

}  // namespace garfish::detail::gpu
