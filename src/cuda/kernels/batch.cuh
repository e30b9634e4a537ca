#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/tile_reader.cuh"
#include "cuda/kernels/tma_loader.cuh"
#include "cuda/ptx/wgmma.cuh"

// The Hopper kernel for many tokens.
//
// `wgmma` takes only its first operand from registers, so it computes transpose(y) = W * transpose(x): each
// consumer warp converts its own channel tiles, and multiplies them by activations in shared memory. As in
// the decode kernel the consumers form a grid, here of whole warpgroups. The last warpgroup gives up its
// registers and loads.
//
// A block takes patch after patch, and the loaders run ahead while the consumers store. Where rows or a
// cluster divide the inputs it has just one patch, because adding the parts overwrites the ring.

namespace garfish::detail::gpu {

struct BatchTile {
  int tokens;
  int warpgroups;
  int warp_tiles;
  /// The most that its registers allow. A second block can be of the next kernel.
  int blocks_per_multiprocessor;
};

template <class Format, class Element, RecordKind Records, BatchTile Tile>
struct Batch {
  using Reader = TileReader<Format, Element, Records>;
  static constexpr int tokens = Tile.tokens;
  static constexpr int octets = tokens / octet_tokens;
  static constexpr int warp_tiles = Tile.warp_tiles;
  /// Steps converted at a time. Two such bursts are in registers: one being multiplied, one being converted.
  static constexpr int burst_steps = 4;
  static constexpr int consumer_warps = Tile.warpgroups * 4;
  static constexpr int threads = (consumer_warps + 4) * warp_lanes;
  static constexpr int blocks_per_multiprocessor = Tile.blocks_per_multiprocessor;
  static constexpr int box_bytes = tokens * box_row_bytes;

  /// Registers are granted in eights.
  static constexpr int launch_registers = 65536 / (threads * blocks_per_multiprocessor) / 8 * 8;
  static constexpr int loader_registers = 32;
  static constexpr int consumer_registers =
      (launch_registers + (launch_registers - loader_registers) / Tile.warpgroups) / 8 * 8;

  using Loader = TmaLoader<Format, tokens>;
  using Sums = SumFragment[warp_tiles][octets];

  static __device__ __forceinline__ void pin_all(Sums& sums) {
#pragma unroll
    for (auto& tile_sums : sums) {
#pragma unroll
      for (SumFragment& fragment : tile_sums) pin(fragment);
    }
  }

  /// A warp's share of the weights in the ring.
  struct WarpTiles {
    const PackedWeights& weights;
    int row;
    int first_tile;
    LaneOffsets lane;
    Reader readers[warp_tiles];

    __device__ __forceinline__ void fetch(const Ring& ring, int step) {
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) {
        readers[tile].fetch(weights, lane, ring.weights(row) + (first_tile + tile) * weights.tile_bytes,
                            step);
      }
    }
  };

  /// Converts a burst of steps, the first of which is fetched already, and starts its products.
  static __device__ __forceinline__ void start_burst(Sums& sums, WarpTiles& tiles, const Ring& ring,
                                                     int first_step) {
    WeightFragment fragments[burst_steps][warp_tiles];
#pragma unroll
    for (int step = 0; step < burst_steps; ++step) {
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) {
        fragments[step][tile] = tiles.readers[tile].rounded_weights(first_step + step);
        pin(fragments[step][tile]);
      }
      if (first_step + step + 1 < tile_steps) tiles.fetch(ring, first_step + step + 1);
    }
    const std::uint64_t activations = swizzled_tile_descriptor(ring.activations(tiles.row));
    wgmma_fence();
#pragma unroll
    for (int step = first_step; step < first_step + burst_steps; ++step) {
      const int offset = step / box_steps * box_bytes + step % box_steps * step_inputs * 2;
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) {
        wgmma<Element>(sums[tile], fragments[step - first_step][tile],
                       advance_descriptor(activations, offset));
      }
    }
    wgmma_commit();
  }

  /// A warp whose tiles lie past the patch multiplies stale bytes, which reach only sums that it never
  /// stores.
  ///
  /// Releasing a stage needs no fence here. Every load from it has fed a product that has finished.
  static __device__ __forceinline__ void multiply(Sums& sums, WarpTiles& tiles, Ring& ring, int input_tiles,
                                                  int stage_rows) {
    std::uint64_t* previous_stage = ring.empty_barrier();
    bool releases = false;
    pin_all(sums);
#pragma unroll 1
    for (int left = input_tiles; left > tiles.row; left -= stage_rows, ring.advance()) {
      ring.wait_for_weights();
      tiles.fetch(ring, 0);
      ring.wait_for_activations();
#pragma unroll
      for (int step = 0; step < tile_steps; step += burst_steps) {
        start_burst(sums, tiles, ring, step);
        // The burst before is over: its registers are free, and so is its stage if it was that stage's last.
        wgmma_wait<1>();
        if (step == 0 && releases) ptx::mbarrier_arrive(previous_stage);
      }
      previous_stage = ring.empty_barrier();
      releases = lane_index() == 0;
    }
    wgmma_wait<0>();
    pin_all(sums);
    if (releases) ptx::mbarrier_arrive(previous_stage);
  }

  static __device__ __forceinline__ void consume(const ProductParams& params, const SharedMemory& shared,
                                                 int warp) {
    Ring ring(shared);
    const int columns = consumer_warps >> (__ffs(params.schedule.stage_rows) - 1);
    const int row = warp * params.schedule.stage_rows / consumer_warps;
    WarpTiles tiles{params.weights, row, (warp - row * columns) * warp_tiles};
    for_each_patch<tokens>(params, [&](const Patch& patch) {
      const Range own_tiles{tiles.first_tile,
                            std::min(int{warp_tiles}, patch.channel_tiles.count - tiles.first_tile)};
      if (row == 0) prefetch_epilogues(params.weights, shared, patch, own_tiles);
      wait_for_previous_kernel();

      Sums sums = {};
      multiply(sums, tiles, ring, patch.input_tiles.count, params.schedule.stage_rows);

      if (params.schedule.split * params.schedule.stage_rows > 1) {
        const PartialSums<Element, consumer_warps, octets> partial_sums(params, shared, patch);
#pragma unroll
        for (int tile = 0; tile < warp_tiles; ++tile) {
          if (tile < own_tiles.count) partial_sums.send(own_tiles.begin + tile, row, sums[tile]);
        }
        partial_sums.add_and_store(warp);
      } else {
        wait_for_copies();
        __syncwarp();
#pragma unroll
        for (int tile = 0; tile < warp_tiles; ++tile) {
          if (tile < own_tiles.count)
            TileWriter<Element>(params.y, shared, patch, own_tiles.begin + tile).store(0, sums[tile]);
        }
        __syncwarp();  // The next patch's epilogues overwrite these.
      }
    });
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::blocks_per_multiprocessor)
    batch_kernel(const __grid_constant__ ProductParams params, const __grid_constant__ TensorMaps maps) {
  const int warp = warp_index();
  const SharedMemory shared(params.shared);
  shared.initialize_barriers(warp, Config::Loader::arrivals, Config::consumer_warps);
  if (!params.weights.settled) wait_for_previous_kernel();

  if (warp >= Config::consumer_warps) {
    shrink_warpgroup_registers<Config::loader_registers>();
    if (warp == Config::consumer_warps) Config::Loader::load_weights(params, maps, Ring(shared));
    if (warp == Config::consumer_warps + 1) Config::Loader::load_activations(params, maps, Ring(shared));
  } else {
    grow_warpgroup_registers<Config::consumer_registers>();
    Config::consume(params, shared, warp);
  }
}

}  // namespace garfish::detail::gpu
