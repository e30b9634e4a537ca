#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/readers.cuh"
#include "cuda/kernels/ring.cuh"

namespace garfish::detail::gpu {

/// That a block takes.
enum class Patches { one, many };

/// The main loop for few tokens, whose speed is that of reading the weights. It multiplies with `mma.sync`,
/// which every GPU has. Its warps divide both the patch's channel tiles and the input tiles of each stage.
template <class Format, class ElementType, RecordKind Records, int Tokens, InputForm Input = InputForm{},
          Patches Count = Patches::one>
class MmaLoop {
 public:
  using Element = ElementType;
  static constexpr int octets = Tokens / octet_tokens;
  /// With more than one dense tile a warp, too few stages would fit.
  static constexpr int warp_tiles = Format::bits == 16 ? 1 : 4 / octets;
  static constexpr int consumer_warps = 8;
  static constexpr LoopTraits traits{.instruction = Instruction::mma,
                                     .activation_dtype = Element::dtype,
                                     .input = Input,
                                     .records = Records,
                                     .tokens = Tokens,
                                     .consumer_warps = consumer_warps,
                                     .team_warps = 1,
                                     .warp_tiles = warp_tiles,
                                     .blocks_per_multiprocessor = 2,
                                     .has_fixed_tile = false,
                                     .is_persistent = Count == Patches::many,
                                     .moves_registers = false,
                                     // Clang takes the defaults of these two for dynamic initializers.
                                     .least_tokens = Tokens,
                                     .token_step = Tokens};
  using Accumulators = Accumulator[warp_tiles][octets];

  __device__ __forceinline__ MmaLoop(const ProductParams& params, const Patch& patch, int warp)
      : params_(params), patch_(patch), share_(share_of(params, patch, warp)) {
    // Tokens past the last repeat it. Their sums are never stored.
#pragma unroll
    for (int octet = 0; octet < octets; ++octet) {
      const int token = std::min(octet * octet_tokens + lane_index() % 8, patch.tokens.count - 1);
      token_offsets_[octet] = keep_in_register(token * box_row_bytes + lane_index() / 8 * 16);
    }
  }

  [[nodiscard]] __device__ __forceinline__ const WarpShare& share() const { return share_; }

  /// The count of tiles becomes a constant, so that their instructions interleave with no branch between
  /// them.
  template <int Tiles = warp_tiles>
  __device__ __forceinline__ void multiply(Accumulators& accumulators, Ring& ring) const {
    if constexpr (Tiles > 1) {
      if (share_.tiles.count < Tiles) {
        multiply<Tiles - 1>(accumulators, ring);
        return;
      }
    }
    const int stage_depth = params_.schedule.stage_depth;
    Reader readers[Tiles];
#pragma unroll 1
    for (int left = patch_.input_tiles.count; left > 0; left -= stage_depth, ring.advance()) {
      ring.wait_for_weights();
      ring.wait_for_activations();
      if (share_.depth < left && share_.tiles.count > 0) multiply_stage(accumulators, readers, ring);
      // Releasing takes a fence. With one patch, no loader waits for the stages of its last lap.
      if (Count == Patches::many || left > params_.shared.stages * stage_depth) ring.release();
    }
#pragma unroll
    for (int spare = Tiles; spare < chains<Tiles> * Tiles; ++spare) {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet)
        add(accumulators[spare % Tiles][octet], accumulators[spare][octet]);
    }
  }

 private:
  using Reader = TileReader<Format, Element, Records>;

  /// Warps w and w + 4 share a scheduler, so the channel tiles, whose counts may differ, change slowest.
  static __device__ __forceinline__ WarpShare share_of(const ProductParams& params, const Patch& patch,
                                                       int warp) {
    const int depth = warp & (params.schedule.stage_depth - 1);
    const auto tiles_before = [&](int first_warp) {
      return first_warp * patch.channel_tiles.count / consumer_warps;
    };
    const int first_tile = tiles_before(warp - depth);
    return {depth, {first_tile, tiles_before(warp - depth + params.schedule.stage_depth) - first_tile}};
  }

  /// A box of activations in registers, where it serves all of a warp's tiles.
  struct Box {
    ActivationFragment steps[box_steps][octets];

    __device__ __forceinline__ Box(const std::byte* box, const int (&token_offsets)[octets]) {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) {
        const std::uint32_t first_half = swizzled(shared_address(box + token_offsets[octet]));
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

    __device__ __forceinline__ void multiply(Accumulator (&accumulators)[octets],
                                             const WeightFragment& weights, int step) const {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet)
        mma<Element>(accumulators[octet], weights, steps[step][octet]);
    }
  };

  /// An `mma` has to wait for the one before on the same accumulator, so few tiles alternate between spare
  /// ones. Not where the routing decides how many tiles there are, since it would then change a row's bits.
  template <int Tiles>
  static constexpr int chains = Count == Patches::one ? warp_tiles / Tiles : 1;

  template <int Tiles>
  __device__ __forceinline__ void multiply_stage(Accumulators& accumulators, Reader (&readers)[Tiles],
                                                 const Ring& ring) const {
    const PackedWeights& weights = params_.weights;
#pragma unroll
    for (int first = 0; first < tile_steps; first += box_steps) {
      Box box(ring.activations(share_.depth) + first / box_steps * params_.shared.box_bytes, token_offsets_);
      if constexpr (Input.applies_pre_scale)
        box.pre_scale(ring.input_factors(share_.depth) + first * step_bytes);
#pragma unroll
      for (int step = first; step < first + box_steps; ++step) {
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          readers[tile].fetch(weights, lane_, ring.tile(weights, share_.depth, share_.tiles.begin + tile),
                              step);
          box.multiply(accumulators[tile + step % chains<Tiles> * Tiles], readers[tile].rounded_weights(step),
                       step - first);
        }
      }
    }
  }

  const ProductParams& params_;
  const Patch& patch_;
  WarpShare share_;
  LaneOffsets lane_;
  int token_offsets_[octets] = {};  ///< Where the lane reads in a box, for each octet.
};

}  // namespace garfish::detail::gpu
