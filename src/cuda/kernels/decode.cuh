#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/tile_reader.cuh"

// The kernel for few tokens, whose speed is that of reading the weights.
//
// A block computes one patch. One warp loads weights and one loads activations, so that weights can flow
// while the kernel before this one is still running. The consumer warps form a grid: its columns divide the
// patch's channel tiles, and its rows divide the input tiles of each stage. Levels go to `mma.sync` unscaled,
// and each group's f32 sum is scaled instead, which is both cheaper and exact.
//
// A block takes at most half of a multiprocessor, which leaves room for the next kernel to fill its ring.

namespace garfish::detail::gpu {

template <class FormatType, class ElementType, int RecordSteps, int Tokens, bool Hopper>
struct Decode {
  using Element = ElementType;
  using Reader = TileReader<FormatType, Element, RecordSteps>;
  static constexpr int record_steps = RecordSteps;
  static constexpr int tokens = Tokens;
  static constexpr int octets = Tokens / octet_tokens;
  static constexpr int threads = (decode_consumer_warps + 2) * warp_lanes;
  static constexpr int blocks_per_multiprocessor = 2;
  /// Activations are held in registers for this many steps, and used for all of a warp's tiles.
  static constexpr int pass_steps = std::max(RecordSteps, 2);

  /// Input tiles in a stage: one for each row of consumers.
  static __device__ __forceinline__ int stage_depth(const ProductParams& params) {
    return decode_consumer_warps >> (__ffs(params.schedule.warp_columns) - 1);
  }

  static __device__ __forceinline__ void load_weights(const ProductParams& params, const Patch& patch,
                                                      Ring ring) {
    if (Hopper && lane_index() != 0) return;
    const int run_bytes = patch.channel_tiles.count * params.weights.tile_bytes;
    const std::uint64_t policy = l2_policy(params.schedule.token_blocks == 1);
    const std::byte* from = patch.first_tile(params.weights);
    for (int left = patch.input_tiles.count; left > 0; left -= stage_depth(params), ring.advance()) {
      const int depth = std::min(left, stage_depth(params));
      ring.wait_until_empty();
      if constexpr (Hopper) ring.expect_bytes(depth * run_bytes);
      for (int row = 0; row < depth; ++row, from += params.weights.input_tile_stride) {
        std::byte* to = ring.weights() + row * run_bytes;
        if constexpr (Hopper) {
          copy_bulk(to, from, run_bytes, ring.full_barrier(), policy);
        } else {
          for (int byte = lane_index() * 16; byte < run_bytes; byte += chunk_bytes)
            copy_16_async(to + byte, from + byte);
        }
      }
      if constexpr (!Hopper) arrive_after_copies(ring.full_barrier());
    }
    if constexpr (!Hopper) wait_for_copies();
  }

  /// Each half of the warp copies one token's part of a tile at a time. Inputs past the end become zeros.
  static __device__ __forceinline__ void load_activations(const ProductParams& params, const Patch& patch,
                                                          Ring ring) {
    const Activations& x = params.x;
    const int first_token = lane_index() / 16;
    const std::uint16_t* first_row = x.data + (patch.tokens.begin + first_token) * x.stride;
    int input = patch.input_tiles.begin * tile_inputs + lane_index() % 16 * 8;
    wait_for_previous_kernel();
    if (params.knob & 1) release_next_kernel();
    for (int left = patch.input_tiles.count; left > 0; left -= stage_depth(params), ring.advance()) {
      ring.wait_until_empty();
      std::byte* to = ring.activations() + first_token * decode_token_bytes + lane_index() % 16 * 16;
      for (int row = std::min(left, stage_depth(params)); row > 0; --row) {
        const int bytes = 2 * std::clamp(x.inputs - input, 0, 8);
        const std::uint16_t* from = first_row + (bytes > 0 ? input : 0);
#pragma unroll
        for (int token = 0; token < Tokens; token += 2) {
          if (first_token + token >= patch.tokens.count) break;
          copy_16_async(to + token * decode_token_bytes, from + token * x.stride, bytes);
        }
        to += patch.tokens.count * decode_token_bytes;
        input += tile_inputs;
      }
      arrive_after_copies(ring.full_barrier());
    }
    wait_for_copies();
  }

  /// One pass's activations. Tokens past the last repeat it; their sums are never stored.
  struct Pass {
    ActivationFragment steps[octets][pass_steps];

    __device__ __forceinline__ Pass(const std::byte* activations, int token_count, int first_step) {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) {
        const int token = std::min(octet * octet_tokens + lane_index() % 8, token_count - 1);
        const std::byte* row = activations + token * decode_token_bytes + lane_index() / 8 * 16;
#pragma unroll
        for (int step = 0; step < pass_steps; step += 2) {
          load_two_steps(steps[octet][step], steps[octet][step + 1],
                         row + (first_step + step) * step_inputs * 2);
        }
      }
    }
  };

  static __device__ __forceinline__ void add_scaled(SumFragment (&sums)[octets],
                                                    const SumFragment (&terms)[octets],
                                                    std::uint32_t channel_pair) {
    const float2 scale = pair_to_floats<Element>(channel_pair);
#pragma unroll
    for (int octet = 0; octet < octets; ++octet) {
      const SumFragment term = terms[octet];
      SumFragment& sum = sums[octet];
      sum = {fmaf(term.x, scale.x, sum.x), fmaf(term.y, scale.x, sum.y), fmaf(term.z, scale.y, sum.z),
             fmaf(term.w, scale.y, sum.w)};
    }
  }

  template <int Tiles>
  static __device__ __forceinline__ void multiply(SumFragment (&sums)[decode_max_warp_tiles][octets],
                                                  const PackedWeights& weights, const std::byte* tiles,
                                                  const std::byte* activations, int token_count) {
    Reader readers[Tiles];
#pragma unroll
    for (int first = 0; first < tile_steps; first += pass_steps) {
      const Pass pass(activations, token_count, first);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
#pragma unroll
        for (int group = first; group < first + pass_steps; group += RecordSteps) {
          SumFragment group_sums[octets] = {};
#pragma unroll
          for (int step = group; step < group + RecordSteps; ++step) {
            readers[tile].fetch(weights, tiles + tile * weights.tile_bytes, step);
            const WeightFragment levels = readers[tile].levels(step);
#pragma unroll
            for (int octet = 0; octet < octets; ++octet)
              mma<Element>(group_sums[octet], levels, pass.steps[octet][step - first]);
          }
          add_scaled(sums[tile], group_sums, readers[tile].scales());
        }
      }
    }
  }

  /// An offset adds itself times the sum of its group's activations, which is a product with ones.
  template <int Tiles>
  static __device__ __forceinline__ void add_offsets(SumFragment (&sums)[decode_max_warp_tiles][octets],
                                                     const PackedWeights& weights, const std::byte* tiles,
                                                     const std::byte* activations, int token_count) {
    constexpr std::uint32_t ones = pair_of_ones<Element>;
#pragma unroll 1
    for (int first = 0; first < tile_steps; first += pass_steps) {
      const Pass pass(activations, token_count, first);
#pragma unroll
      for (int group = 0; group < pass_steps; group += RecordSteps) {
        SumFragment totals[octets] = {};
#pragma unroll
        for (int step = group; step < group + RecordSteps; ++step) {
#pragma unroll
          for (int octet = 0; octet < octets; ++octet)
            mma<Element>(totals[octet], {{ones, ones, ones, ones}}, pass.steps[octet][step]);
        }
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          add_scaled(sums[tile], totals,
                     Reader::offsets(weights, tiles + tile * weights.tile_bytes, first + group));
        }
      }
    }
  }

  /// The tile count is a constant so that the tiles' instructions interleave, with no branch between them.
  template <int Tiles>
  static __device__ __forceinline__ void drain_ring(SumFragment (&sums)[decode_max_warp_tiles][octets],
                                                    const ProductParams& params, const Patch& patch,
                                                    Ring ring, int row, Range own_tiles) {
    if constexpr (Tiles > 1) {
      if (own_tiles.count < Tiles) return drain_ring<Tiles - 1>(sums, params, patch, ring, row, own_tiles);
    }
    const PackedWeights& weights = params.weights;
    const int weights_offset = (row * patch.channel_tiles.count + own_tiles.begin) * weights.tile_bytes;
    const int activations_offset = row * patch.tokens.count * decode_token_bytes;
    for (int left = patch.input_tiles.count; left > 0; left -= stage_depth(params), ring.advance()) {
      ring.wait_until_full();
      if (row < left && own_tiles.count > 0) {
        const std::byte* tiles = ring.weights() + weights_offset;
        const std::byte* activations = ring.activations() + activations_offset;
        multiply<Tiles>(sums, weights, tiles, activations, patch.tokens.count);
        if (weights.zero_kind == ZeroKind::offset)
          add_offsets<Tiles>(sums, weights, tiles, activations, patch.tokens.count);
      }
      ring.release(ring.stage());
    }
  }

  static __device__ __forceinline__ void consume(const ProductParams& params, const Patch& patch,
                                                 Barriers& barriers, int warp) {
    // Warps w and w + 4 share a scheduler, so columns, whose loads may differ, change slowest.
    const int row = warp % stage_depth(params);
    const int column = warp / stage_depth(params);
    const Range own_tiles = EvenSplit(patch.channel_tiles.count, params.schedule.warp_columns)[column];
    if (row == 0) prefetch_epilogues(params, patch, own_tiles);
    wait_for_previous_kernel();

    SumFragment sums[decode_max_warp_tiles][octets] = {};
    drain_ring<decode_max_warp_tiles>(sums, params, patch, Ring(barriers, params.shared), row, own_tiles);

    const PartialSums<Element, decode_consumer_warps> partial_sums(params, patch, barriers,
                                                                   stage_depth(params));
#pragma unroll
    for (int tile = 0; tile < decode_max_warp_tiles; ++tile) {
      if (tile >= own_tiles.count) break;
#pragma unroll
      for (int octet = 0; octet < octets; ++octet)
        partial_sums.send(own_tiles.begin + tile, octet, row, sums[tile][octet]);
    }
    partial_sums.add_and_store();
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::blocks_per_multiprocessor)
    decode_kernel(const __grid_constant__ ProductParams params) {
  __shared__ Barriers barriers;
  // Every lane that copies with `cp.async` arrives for itself; the copy engine's lane arrives once.
  barriers.initialize(warp_lanes + (on_hopper ? 1 : warp_lanes), decode_consumer_warps);
  if (!(params.knob & 1)) release_next_kernel();
  if (!params.weights.settled) wait_for_previous_kernel();

  const Patch patch = Patch::at<Config::tokens>(params, cluster_index());
  const int warp = warp_index();
  if (warp < decode_consumer_warps) {
    Config::consume(params, patch, barriers, warp);
  } else if (warp == decode_consumer_warps) {
    Config::load_weights(params, patch, Ring(barriers, params.shared));
  } else {
    Config::load_activations(params, patch, Ring(barriers, params.shared));
  }
}

}  // namespace garfish::detail::gpu
