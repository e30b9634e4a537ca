#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/readers.cuh"
#include "cuda/kernels/ring.cuh"

namespace garfish::detail::gpu {

/// How many patches a block computes.
enum class Patches { one, many };

/// The main loop that multiplies with `mma.sync`, which every GPU has. On Hopper it is the fastest for few
/// tokens, and elsewhere it takes many too. Its warps divide both the patch's channel tiles and the input
/// tiles of each stage.
template <class Format, class ElementType, RecordKind Records, int Tokens, InputForm Input = InputForm{},
          Patches Count = Patches::one>
class MmaLoop {
 public:
  using Element = ElementType;
  static constexpr int octets = Tokens / octet_tokens;
  static constexpr bool decodes = Tokens <= most_decode_tokens;
  /// Dense weights get one tile for each warp, since more would leave room for too few stages. Other formats
  /// get at least two, or reading the activations from shared memory would take longer than multiplying them.
  static constexpr int warp_tiles = Format::bits == 16 ? 1 : std::max(4 / octets, 2);
  static constexpr int consumer_warps = 8;
  static constexpr LoopTraits traits{.instruction = Instruction::mma,
                                     .activation_dtype = Element::dtype,
                                     .input = Input,
                                     .records = Records,
                                     .tokens = Tokens,
                                     .consumer_warps = consumer_warps,
                                     .team_warps = 1,
                                     .warp_tiles = warp_tiles,
                                     .blocks_per_multiprocessor = decodes ? 2 : 1,
                                     .has_fixed_tile = false,
                                     .is_persistent = Count == Patches::many,
                                     .moves_registers = false,
                                     // Clang takes the defaults of these two for dynamic initializers.
                                     .least_tokens = Tokens,
                                     .token_step = Tokens};
  using Accumulators = Accumulator[warp_tiles][octets];

  __device__ __forceinline__ MmaLoop(const ProductParams& params, const Patch& patch, int warp)
      : params_(params), patch_(patch), share_(share_of(params, patch, warp)) {
    // Rows past the last token repeat that token or hold stale bytes. Their sums are never stored.
#pragma unroll
    for (int octet = 0; octet < addressed_octets; ++octet) {
      const int token =
          std::min(octet * octet_tokens + lane_index() % 8, decodes ? patch.tokens.count - 1 : Tokens);
      token_offsets_[octet] = keep_in_register(token * box_row_bytes + lane_index() / 8 * 16);
    }
  }

  [[nodiscard]] __device__ __forceinline__ const WarpShare& share() const { return share_; }

  /// The recursion makes the warp's number of tiles a compile-time constant, so that their instructions
  /// interleave with no branch between them.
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
      // Releasing a stage costs a fence. Skip it for the last pass over the ring if no patch follows.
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

  /// Warps w and w + 4 share a warp scheduler. To balance the schedulers, neighbouring warps differ in depth
  /// first, and the warps that get an extra channel tile are neighbours.
  static __device__ __forceinline__ WarpShare share_of(const ProductParams& params, const Patch& patch,
                                                       int warp) {
    const int stage_depth = params.schedule.stage_depth;
    const int column = warp >> (__ffs(stage_depth) - 1);
    const int fewest = patch.channel_tiles.count * stage_depth / consumer_warps;
    const int larger_shares =
        patch.channel_tiles.count - (fewest * consumer_warps >> (__ffs(stage_depth) - 1));
    return {warp & (stage_depth - 1),
            {column * fewest + std::min(column, larger_shares), fewest + (column < larger_shares ? 1 : 0)}};
  }

  static constexpr int held_steps = decodes ? box_steps : 2;
  /// With many tokens a box has a row for every token, so the other octets lie at fixed offsets from the
  /// first.
  static constexpr int addressed_octets = decodes ? octets : 1;

  /// Some steps of activations in registers, where they serve all of a warp's tiles.
  struct HeldSteps {
    ActivationFragment steps[held_steps][octets];

    /// Loads them from a box, starting at `first_step`.
    __device__ __forceinline__ HeldSteps(const std::byte* box, int first_step,
                                         const int (&token_offsets)[addressed_octets]) {
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) {
        const std::uint32_t row = swizzled(shared_address(box + token_offsets[octet % addressed_octets]));
        const int rows_before = (octet - octet % addressed_octets) * octet_tokens * box_row_bytes;
#pragma unroll
        for (int step = 0; step < held_steps; step += 2)
          load_two_steps(steps[step][octet], steps[step + 1][octet],
                         (row ^ (first_step + step) * step_bytes) + rows_before);
      }
    }

    /// Multiplies by the pre-scale. `ldmatrix` reads its one row for every token, which puts the factors in
    /// the same order as the activations.
    __device__ __forceinline__ void pre_scale(const std::byte* row) {
      ActivationFragment factors[held_steps];
#pragma unroll
      for (int step = 0; step < held_steps; step += 2)
        load_two_steps(factors[step], factors[step + 1],
                       shared_address(row) + lane_index() / 8 * 16 + step * step_bytes);
#pragma unroll
      for (int step = 0; step < held_steps; ++step) {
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

  /// An `mma` waits for the previous one on the same accumulator, so a warp with few tiles alternates between
  /// several sets of accumulators, and adds them at the end. Loops of many patches do not: there the routing
  /// may decide the number of tiles, and that must not change a row's bits.
  template <int Tiles>
  static constexpr int chains = Count == Patches::one ? warp_tiles / Tiles : 1;

  template <int Tiles>
  __device__ __forceinline__ void multiply_stage(Accumulators& accumulators, Reader (&readers)[Tiles],
                                                 const Ring& ring) const {
    // With many tokens, the loop and the barrier keep the compiler from loading so far ahead that registers
    // spill.
#pragma unroll(decodes ? 2 : 1)
    for (unsigned box = 0; box < tile_steps / box_steps; ++box) {
#pragma unroll
      for (int first = 0; first < box_steps; first += held_steps) {
        HeldSteps held(ring.activations(share_.depth) + box * params_.shared.box_bytes, first,
                       token_offsets_);
        const int first_step = static_cast<int>(box % 2) * box_steps + first;
        if constexpr (Input.applies_pre_scale)
          held.pre_scale(ring.input_factors(share_.depth) + first_step * step_bytes);
        multiply_held(accumulators, readers, ring, held, first_step);
        if constexpr (!decodes) __syncwarp();
      }
    }
  }

  template <int Tiles>
  __device__ __forceinline__ void multiply_held(Accumulators& accumulators, Reader (&readers)[Tiles],
                                                const Ring& ring, const HeldSteps& held,
                                                int first_step) const {
    const PackedWeights& weights = params_.weights;
#pragma unroll
    for (int index = 0; index < held_steps; ++index) {
      const int step = first_step + index;
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        readers[tile].fetch(weights, lane_, ring.tile(weights, share_.depth, share_.tiles.begin + tile),
                            step);
        held.multiply(accumulators[tile + index % chains<Tiles> * Tiles], readers[tile].rounded_weights(step),
                      index);
      }
    }
  }

  const ProductParams& params_;
  const Patch& patch_;
  WarpShare share_;
  LaneOffsets lane_;
  int token_offsets_[addressed_octets] = {};  ///< Where the lane reads in a box.
};

}  // namespace garfish::detail::gpu
