#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/tile_reader.cuh"

// The kernel for few tokens, whose speed is that of reading the weights.
//
// A block computes one patch. One warp loads weights and one loads activations. The consumer warps form a
// grid: its columns divide the patch's channel tiles, and its rows divide the input tiles of each stage. They
// multiply with `mma.sync`, and add up the rows' sums at the end.

namespace garfish::detail::gpu {

template <class Format, class Element, RecordKind Records, int Tokens, class LoaderType>
struct Decode {
  using Loader = LoaderType;
  using Reader = TileReader<Format, Element, Records>;
  static constexpr int tokens = Tokens;
  static constexpr int octets = Tokens / octet_tokens;
  static constexpr int warp_tiles = octets == 1 ? 4 : 2;
  static constexpr int consumer_warps = 8;
  static constexpr int threads = (consumer_warps + 2) * warp_lanes;
  static constexpr int blocks_per_multiprocessor = 2;
  /// Activations are held in registers for this many steps, and used for all of a warp's tiles.
  static constexpr int pass_steps = 4;

  using Sums = SumFragment[warp_tiles][octets];

  /// Where a lane reads in each stage. Tokens past the last repeat it; their sums are never stored.
  struct Cursor {
    LaneOffsets lane;
    int row;
    int first_tile;
    int activations[octets];

    __device__ __forceinline__ Cursor(const Patch& patch, int warp_row, Range tiles)
        : row(warp_row), first_tile(tiles.begin) {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) {
        const int token = std::min(octet * octet_tokens + lane_index() % 8, patch.tokens.count - 1);
        activations[octet] = keep_in_register(token * decode_token_bytes + lane_index() / 8 * 16);
      }
    }
  };

  struct Pass {
    ActivationFragment steps[pass_steps][octets];

    __device__ __forceinline__ Pass(const Ring& ring, const Cursor& cursor, int first_step) {
#pragma unroll
      for (int step = 0; step < pass_steps; step += 2) {
#pragma unroll
        for (int octet = 0; octet < octets; ++octet) {
          load_two_steps(steps[step][octet], steps[step + 1][octet],
                         ring.activations(cursor.row) + cursor.activations[octet] +
                             (first_step + step) * step_inputs * 2);
        }
      }
    }

    __device__ __forceinline__ void multiply(SumFragment (&sums)[octets], const WeightFragment& weights,
                                             int step) const {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) mma<Element>(sums[octet], weights, steps[step][octet]);
    }
  };

  /// A product has to wait for the one before on the same sums, so few tiles alternate between spare sums.
  template <int Tiles>
  static constexpr int chains = warp_tiles / Tiles;

  template <int Tiles>
  static __device__ __forceinline__ void multiply(Sums& sums, Reader (&readers)[Tiles],
                                                  const PackedWeights& weights, const Ring& ring,
                                                  const Cursor& cursor) {
#pragma unroll
    for (int first = 0; first < tile_steps; first += pass_steps) {
      const Pass pass(ring, cursor, first);
#pragma unroll
      for (int step = 0; step < pass_steps; ++step) {
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          readers[tile].fetch(weights, cursor.lane,
                              ring.weights(cursor.row) + (cursor.first_tile + tile) * weights.tile_bytes,
                              first + step);
          pass.multiply(sums[tile + (first + step) % chains<Tiles> * Tiles],
                        readers[tile].rounded_weights(first + step), step);
        }
      }
    }
  }

  /// The tile count is a constant so that the tiles' instructions interleave, with no branch between them.
  template <int Tiles>
  static __device__ __forceinline__ void drain_ring(Sums& sums, const ProductParams& params,
                                                    const Patch& patch, Ring ring, const Cursor& cursor,
                                                    int tile_count) {
    if constexpr (Tiles > 1) {
      if (tile_count < Tiles) return drain_ring<Tiles - 1>(sums, params, patch, ring, cursor, tile_count);
    }
    Reader readers[Tiles];
#pragma unroll 1
    for (int left = patch.input_tiles.count; left > 0; left -= params.schedule.stage_rows, ring.advance()) {
      ring.wait_for_weights();
      ring.wait_for_activations();
      if (cursor.row < left && tile_count > 0) multiply(sums, readers, params.weights, ring, cursor);
      ring.release();
    }
#pragma unroll
    for (int spare = Tiles; spare < chains<Tiles> * Tiles; ++spare) {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) add(sums[spare % Tiles][octet], sums[spare][octet]);
    }
  }

  static __device__ __forceinline__ void consume(const ProductParams& params, const SharedMemory& shared,
                                                 int warp) {
    const Patch patch = Patch::at<Tokens>(params, cluster_index());
    // Warps w and w + 4 share a scheduler, so columns, whose loads may differ, change slowest.
    const int row = warp & (params.schedule.stage_rows - 1);
    const auto tiles_before = [&](int first_warp) {
      return first_warp * patch.channel_tiles.count / consumer_warps;
    };
    const int first_tile = tiles_before(warp - row);
    const Range own_tiles{first_tile, tiles_before(warp - row + params.schedule.stage_rows) - first_tile};
    const Cursor cursor(patch, row, own_tiles);
    if (row == 0) prefetch_epilogues(params.weights, shared, patch, own_tiles);
    wait_for_previous_kernel();

    Sums sums = {};
    drain_ring<warp_tiles>(sums, params, patch, Ring(shared), cursor, own_tiles.count);

    const PartialSums<Element, consumer_warps, octets> partial_sums(params, shared, patch);
#pragma unroll
    for (int tile = 0; tile < warp_tiles; ++tile) {
      if (tile < own_tiles.count) partial_sums.send(own_tiles.begin + tile, row, sums[tile]);
    }
    partial_sums.add_and_store(warp);
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::blocks_per_multiprocessor)
    decode_kernel(const __grid_constant__ ProductParams params,
                  const __grid_constant__ CUtensorMap activations) {
  const int warp = warp_index();
  const SharedMemory shared(params.shared);
  shared.initialize_barriers(warp, Config::Loader::arrivals, Config::consumer_warps);
  if (!params.weights.settled) wait_for_previous_kernel();

  if (warp == Config::consumer_warps) {
    Config::Loader::load_weights(params, Ring(shared));
  } else if (warp > Config::consumer_warps) {
    Config::Loader::load_activations(params, &activations, Ring(shared));
  } else {
    Config::consume(params, shared, warp);
  }
}

}  // namespace garfish::detail::gpu
