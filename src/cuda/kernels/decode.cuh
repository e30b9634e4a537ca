#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/readers.cuh"
#include "cuda/kernels/ring.cuh"

// The kernel for few tokens, whose speed is that of reading the weights.
//
// A block computes one patch. One warp loads weights and one loads activations. The consumer warps form a
// grid: its columns divide the patch's channel tiles, and its rows divide the input tiles of each stage. They
// multiply with `mma.sync`, and add up the rows' sums at the end.

namespace garfish::detail::gpu {

template <class Format, class Element, RecordKind Records, int Tokens, InputKind Input, class LoaderType>
struct Decode {
  using Loader = LoaderType;
  using Reader = TileReader<Format, Element, Records>;
  static constexpr int tokens = Tokens;
  static constexpr int octets = Tokens / octet_tokens;
  /// With more than one dense tile a warp, too few stages would fit.
  static constexpr int warp_tiles = Format::bits == 16 ? 1 : 4 / octets;
  static constexpr int consumer_warps = 8;
  static constexpr int threads = (consumer_warps + 2) * warp_lanes;
  static constexpr int blocks_per_multiprocessor = 2;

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
        activations[octet] = keep_in_register(token * box_row_bytes + lane_index() / 8 * 16);
      }
    }
  };

  /// A box of activations in registers, where it serves all of a warp's tiles.
  struct Box {
    ActivationFragment steps[box_steps][octets];

    __device__ __forceinline__ Box(const std::byte* box, const Cursor& cursor) {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) {
        const std::uint32_t first_half = swizzled(shared_address(box + cursor.activations[octet]));
        load_two_steps(steps[0][octet], steps[1][octet], first_half);
        load_two_steps(steps[2][octet], steps[3][octet], first_half ^ box_row_bytes / 2);
      }
    }

    /// Read as if it were every token's row, the pre-scale comes in the order of the activations.
    __device__ __forceinline__ void pre_scale(const std::byte* row) {
      ActivationFragment factors[box_steps];
      const std::uint32_t first_half = shared_address(row) + lane_index() / 8 * 16;
      load_two_steps(factors[0], factors[1], first_half);
      load_two_steps(factors[2], factors[3], first_half + box_row_bytes / 2);
#pragma unroll
      for (int step = 0; step < box_steps; ++step) {
#pragma unroll
        for (ActivationFragment& tokens : steps[step]) {
          tokens = {{pair_multiply<Element>(tokens.pairs[0], factors[step].pairs[0]),
                     pair_multiply<Element>(tokens.pairs[1], factors[step].pairs[1])}};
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
                                                  const ProductParams& params, const Ring& ring,
                                                  const Cursor& cursor) {
#pragma unroll
    for (int first = 0; first < tile_steps; first += box_steps) {
      Box box(ring.activations(cursor.row) + first / box_steps * params.shared.box_bytes, cursor);
      if constexpr (Input == InputKind::pre_scaled)
        box.pre_scale(ring.input_factors(cursor.row) + first * step_bytes);
#pragma unroll
      for (int step = first; step < first + box_steps; ++step) {
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          readers[tile].fetch(params.weights, cursor.lane,
                              ring.tile(params.weights, cursor.row, cursor.first_tile + tile), step);
          box.multiply(sums[tile + step % chains<Tiles> * Tiles], readers[tile].rounded_weights(step),
                       step - first);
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
      if (tile_count < Tiles) {
        drain_ring<Tiles - 1>(sums, params, patch, ring, cursor, tile_count);
        return;
      }
    }
    Reader readers[Tiles];
#pragma unroll 1
    for (int left = patch.input_tiles.count; left > 0; left -= params.schedule.stage_rows, ring.advance()) {
      ring.wait_for_weights();
      ring.wait_for_activations();
      if (cursor.row < left && tile_count > 0) multiply(sums, readers, params, ring, cursor);
      // Releasing takes a fence. A block has one patch, so no loader waits for the stages of its last lap.
      if (left > params.shared.stages * params.schedule.stage_rows) ring.release();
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
    begin_push(params.y.exchange, shared);

    WarpTokenFactors<Tokens> token_factors(params.y.factors, patch);
    Sums sums = {};
    drain_ring<warp_tiles>(sums, params, patch, Ring(shared), cursor, own_tiles.count);
    token_factors.apply(sums);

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
                  const __grid_constant__ typename Config::Loader::Maps maps) {
  const int warp = warp_index();
  if constexpr (on_hopper) {
    if (warp == Config::consumer_warps + 1) Config::Loader::prefetch_weights(params, maps);
  }
  const SharedMemory shared(params.shared);
  shared.initialize_barriers(warp, Config::Loader::arrivals, Config::consumer_warps);
  if (!params.weights.settled) wait_for_previous_kernel();

  if (warp == Config::consumer_warps) {
    Config::Loader::load_weights(params, maps, Ring(shared));
  } else if (warp > Config::consumer_warps) {
    Config::Loader::load_activations(params, maps, Ring(shared));
  } else {
    Config::consume(params, shared, warp);
  }
}

template <class Format, class Element, RecordKind Records, int Tokens, InputKind Input, class Loader>
Kernel describe_decode() {
  using Config = Decode<Format, Element, Records, Tokens, Input, Loader>;
  return {.function = reinterpret_cast<const void*>(&decode_kernel<Config>),
          .family = Family::decode,
          .activation_dtype = Element::dtype,
          .input = Input,
          .records = Records,
          .threads = Config::threads,
          .tokens = Tokens,
          .consumer_warps = Config::consumer_warps,
          .warp_tiles = Config::warp_tiles,
          .blocks_per_multiprocessor = Config::blocks_per_multiprocessor};
}

}  // namespace garfish::detail::gpu
