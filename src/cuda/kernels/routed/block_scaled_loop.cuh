#pragma once

#include <cstdint>

#include "cuda/kernels/lane_outputs.cuh"
#include "cuda/kernels/wgmma_tile.cuh"

namespace garfish::detail::gpu {

/// The main loop for many rows of FP8 activations, where FP8 weights share their scales in blocks of 128
/// outputs.
///
/// Such weights need no conversion, so tensor cores read both operands from shared memory, and tokens can be
/// the rows of the `wgmma`. A lane then holds two tokens and many channels with the same scale. Adding a
/// tile's product to the accumulators therefore takes one instruction for each value, where `WgmmaFp8Loop`
/// needs two and is bound by them.
template <class ElementType>
class BlockScaledLoop {
  static constexpr int wgmma_rows = 64;  ///< A token tile, which is the rows of one `wgmma`.
  static constexpr int token_tiles = 2;
  static constexpr WgmmaTile tile{.tokens = token_tiles * wgmma_rows, .warpgroups = 2, .warp_tiles = 2};
  /// Every warp of a warpgroup holds all of these channel tiles, for 16 tokens of each token tile.
  static constexpr int tiles = warpgroup_warps * tile.warp_tiles;

 public:
  using Element = ElementType;
  static constexpr LoopTraits traits = [] {
    LoopTraits own = tile.traits(Element::dtype, {Encoding::fp8}, coarse_records);
    own.least_tokens = own.token_step = wgmma_rows;
    own.has_token_rows = true;
    return own;
  }();

  __device__ __forceinline__ BlockScaledLoop(const ProductParams& params, const Patch& patch, int warp)
      : params_(params),
        patch_(patch),
        first_tile_(warp / warpgroup_warps * tiles),
        first_token_(warp % warpgroup_warps * 16 + lane_index() / 4) {}

  /// Multiplies the patch and stores it. y takes `StorePath::pairs` or `sigmoid_gate`, and its rows are
  /// padded.
  __device__ __forceinline__ void run(Ring& ring, const float4* epilogue_pairs, const int* sources) const {
    if (first_tile_ >= patch_.channel_tiles.count) {
      skip_stages(ring, patch_.input_tiles.count, 0, 1);
      return;
    }
    Sums sums[token_tiles] = {};
    if (patch_.tokens.count <= wgmma_rows) {
      multiply<1>(sums, ring);
    } else {
      multiply<token_tiles>(sums, ring);
    }
#pragma unroll
    for (int token_tile = 0; token_tile < token_tiles; ++token_tile) {
      if (token_tile * wgmma_rows >= patch_.tokens.count) return;
      if (params_.y.path == StorePath::pairs) {
        store<false>(sums[token_tile], first_token_ + token_tile * wgmma_rows, epilogue_pairs, sources);
      } else {
        store<true>(sums[token_tile], first_token_ + token_tile * wgmma_rows, epilogue_pairs, sources);
      }
    }
  }

 private:
  /// For each tile, two of its even channels and then the two odd ones beside them. x and y are of the lane's
  /// first token, and z and w of the one that is eight later.
  using Sums = Accumulator[2 * tiles];

  template <int TokenTiles>
  __device__ __forceinline__ void multiply(Sums (&sums)[token_tiles], Ring& ring) const {
#pragma unroll 1
    for (int left = patch_.input_tiles.count; left > 0; --left, ring.advance()) {
      ring.wait_for_weights();
      const TileAddress first = ring.tile(params_.weights, 0, first_tile_);
      // A gate's scale, and its up projection's.
      const float2 channels = params_.weights.scale_bytes > 0 ? load<float2>(first.scales) : float2{1, 1};
      const std::uint64_t weights = swizzled_tile_descriptor(first.data);
      ring.wait_for_activations();
#pragma unroll
      for (int token_tile = 0; token_tile < TokenTiles; ++token_tile) {
        const float* scales =
            reinterpret_cast<const float*>(ring.input_factors(0)) + token_tile * wgmma_rows + first_token_;
        const float2 tokens = params_.x.group_scales != nullptr ? float2{scales[0], scales[8]} : float2{1, 1};
        const std::uint64_t activations =
            swizzled_tile_descriptor(ring.activations(0) + token_tile * wgmma_rows * box_row_bytes);
        Sums product;
        wgmma_fence();
        wgmma_shared<Accumulate::no>(product, activations, weights);
#pragma unroll
        for (int offset = step_bytes; offset < box_row_bytes; offset += step_bytes)
          wgmma_shared<Accumulate::yes>(product, advance_descriptor(activations, offset),
                                        advance_descriptor(weights, offset));
        wgmma_commit();
        wgmma_wait<0>();
        pin(product);
        add_scaled(sums[token_tile], product, tokens, channels);
        pin(sums[token_tile]);
      }
      // Releasing the stage needs no fence, since every load from it has already fed a sum.
      if (ring.shared().arrives()) ptx::mbarrier_arrive(ring.empty_barrier());
    }
  }

  static __device__ __forceinline__ void add_scaled(Sums& sums, const Sums& product, float2 tokens,
                                                    float2 channels) {
#pragma unroll
    for (int index = 0; index < 2 * tiles; ++index) {
      const float channel = index % 2 == 0 ? channels.x : channels.y;
      const float2 factors{tokens.x * channel, tokens.y * channel};
      const Accumulator& more = product[index];
      Accumulator& sum = sums[index];
      sum = {fmaf(more.x, factors.x, sum.x), fmaf(more.y, factors.x, sum.y), fmaf(more.z, factors.y, sum.z),
             fmaf(more.w, factors.y, sum.w)};
    }
  }

  template <bool IsGated>
  __device__ __forceinline__ void store(const Sums& sums, int first_token, const float4* epilogue_pairs,
                                        const int* sources) const {
    const Destination& y = params_.y;
    const int first_pair = first_tile_ * tile_channel_pairs + lane_index() % 4 * 2;
    const int first_column =
        (patch_.channel_tiles.begin * tile_channel_pairs + first_pair) * (IsGated ? 1 : 2);
#pragma unroll
    for (int later = 0; later < 2; ++later) {
      const int token = first_token + 8 * later;
      if (token >= patch_.tokens.count) return;
      const float factor = y.factors(sources[token]);
      auto* row = static_cast<std::uint16_t*>(y.data) + (patch_.tokens.begin + token) * y.stride;
#pragma unroll
      for (int index = 0; index < tiles; ++index) {
        const auto outputs_of = [&](int pair, float even, float odd) {
          const float4 both = epilogue_pairs[first_pair + index * tile_channel_pairs + pair];
          return float2{ChannelEpilogue{both.x, both.y}(even * factor, 1),
                        ChannelEpilogue{both.z, both.w}(odd * factor, 1)};
        };
        const Accumulator& evens = sums[2 * index];
        const Accumulator& odds = sums[2 * index + 1];
        const float2 one = later == 0 ? outputs_of(0, evens.x, odds.x) : outputs_of(0, evens.z, odds.z);
        const float2 other = later == 0 ? outputs_of(1, evens.y, odds.y) : outputs_of(1, evens.w, odds.w);
        const int column = first_column + index * (IsGated ? tile_channel_pairs : tile_channels);
        if constexpr (IsGated) {
          store_if(column < y.columns, reinterpret_cast<std::uint32_t*>(row + column),
                   pair_from_floats<Element>(y.finish.sigmoid_gate(one.x, one.y),
                                             y.finish.sigmoid_gate(other.x, other.y)));
        } else {
          store_if(column < y.columns, reinterpret_cast<uint2*>(row + column),
                   {pair_from_floats<Element>(one.x, one.y), pair_from_floats<Element>(other.x, other.y)});
        }
      }
    }
  }

  const ProductParams& params_;
  const Patch& patch_;
  int first_tile_;
  int first_token_;  ///< The lane's first token within each token tile.
};

}  // namespace garfish::detail::gpu
