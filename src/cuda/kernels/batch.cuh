#pragma once

#include <algorithm>
#include <vector>

#include "cuda/kernels/batch_tile.cuh"
#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/tma_loader.cuh"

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

template <class Format, class Element, BatchTile Tile, class Loop>
struct Batch {
  using Loader = TmaLoader<Format, Tile.tokens, Loop::input>;
  static constexpr int tokens = Tile.tokens;
  static constexpr int threads = Tile.threads();
  static constexpr int blocks_per_multiprocessor = Tile.blocks_per_multiprocessor;
  static constexpr int loader_registers = Tile.loader_registers();
  static constexpr int consumer_registers = Tile.consumer_registers();
  static constexpr int octets = Tile.octets();
  static constexpr int warp_tiles = Tile.warp_tiles;
  static constexpr int consumer_warps = Tile.warpgroups * 4;

  /// Releases the stages of a patch unread. Waiting for each keeps the warp from arriving a lap early.
  static __device__ __forceinline__ void pass_over(const ProductParams& params, Ring& ring, int input_tiles) {
#pragma unroll 1
    for (int left = input_tiles; left > 0; left -= params.schedule.stage_rows, ring.advance()) {
      ring.wait_for_weights();
      ring.wait_for_activations();
      ring.release();
    }
  }

  static __device__ __forceinline__ void consume(const ProductParams& params, const SharedMemory& shared,
                                                 int warp) {
    Ring ring(shared);
    const int columns = consumer_warps >> (__ffs(params.schedule.stage_rows) - 1);
    const int row = warp * params.schedule.stage_rows / consumer_warps;
    const WarpShare share{row, (warp - row * columns) * warp_tiles};
    Loop loop(params, share);
    for_each_patch<Tile.tokens>(params, [&](const Patch& patch) {
      const Range own_tiles{share.first_tile,
                            std::min(int{warp_tiles}, patch.channel_tiles.count - share.first_tile)};
      if (row == 0) prefetch_epilogues(params.weights, shared, patch, own_tiles);
      wait_for_previous_kernel();
      begin_push(params.y.exchange, shared);

      const int tiles_before_warpgroup = share.first_tile - warp % 4 * warp_tiles;
      const bool sits_out =
          tokens >= least_tapered_tokens && tiles_before_warpgroup >= patch.channel_tiles.count;
      if (sits_out) pass_over(params, ring, patch.input_tiles.count - row);

      WarpTokenFactors<Tile.tokens> token_factors(params.y.factors, patch);
      typename Loop::Sums sums = {};
      loop.multiply(sums, ring, sits_out ? 0 : patch.input_tiles.count);
      token_factors.apply(sums);

      if (params.schedule.split * params.schedule.stage_rows > 1) {
        const PartialSums<Element, consumer_warps, octets> partial_sums(params, shared, patch);
#pragma unroll
        for (int tile = 0; tile < warp_tiles; ++tile) {
          if (tile < own_tiles.count) partial_sums.send(own_tiles.begin + tile, row, sums[tile]);
        }
        partial_sums.add_and_store(warp);
      } else {
        wait_for_copies();
        __syncwarp();  // Lanes read epilogues that others have copied.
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
    batch_kernel(const __grid_constant__ ProductParams params,
                 const __grid_constant__ typename Config::Loader::Maps maps) {
  const int warp = warp_index();
  if (warp == Config::consumer_warps + 1) Config::Loader::prefetch_weights(params, maps);
  const SharedMemory shared(params.shared);
  shared.initialize_barriers(warp, Config::Loader::arrivals, Config::consumer_warps);
  if (is_paired<Config::tokens>(params)) Pair::join(shared);
  if (!params.weights.settled) wait_for_previous_kernel();

  if (warp >= Config::consumer_warps) {
    shrink_warpgroup_registers<Config::loader_registers>();
    if (warp == Config::consumer_warps) {
      Config::Loader::load_weights(params, maps, Ring(shared));
    } else if (warp == Config::consumer_warps + 1) {
      Config::Loader::load_activations(params, maps, Ring(shared));
      if (is_paired<Config::tokens>(params)) Pair::leave();
    }
  } else {
    grow_warpgroup_registers<Config::consumer_registers>();
    Config::consume(params, shared, warp);
  }
}

template <template <class, class, RecordKind, BatchTile> class Loop, class Format, class Element,
          RecordKind Records, BatchTile Tile>
Kernel describe_batch() {
  using MainLoop = Loop<Format, Element, Records, Tile>;
  using Config = Batch<Format, Element, Tile, MainLoop>;
  return {.function = reinterpret_cast<const void*>(&batch_kernel<Config>),
          .family = Family::batch,
          .activation_dtype = Element::dtype,
          .input = MainLoop::input,
          .records = Records,
          .threads = Config::threads,
          .tokens = Tile.tokens,
          .consumer_warps = Config::consumer_warps,
          .warp_tiles = Tile.warp_tiles,
          .blocks_per_multiprocessor = Tile.blocks_per_multiprocessor,
          .least_registers = Tile.launch_registers()};
}

template <template <class, class, RecordKind, BatchTile> class Loop, class Format, class Element,
          RecordKind Records, BatchTile... Tiles>
void add_batch_kernels(std::vector<Kernel>& kernels) {
  (kernels.push_back(describe_batch<Loop, Format, Element, Records, Tiles>()), ...);
}

}  // namespace garfish::detail::gpu
