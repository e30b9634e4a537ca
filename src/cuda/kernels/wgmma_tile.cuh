#pragma once

#include <algorithm>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/ring.cuh"
#include "cuda/ptx/wgmma.cuh"

// What the main loops for many tokens have in common. `wgmma` takes only its first operand from registers, so
// each consumer warp converts its own channel tiles, and its warpgroup multiplies them by activations in
// shared memory. The last warpgroup of the block gives up its registers, and loads.

namespace garfish::detail::gpu {

/// The shape of a `wgmma` kernel's block.
struct WgmmaTile {
  int tokens;
  int warpgroups;      ///< Consumer warpgroups.
  int warp_tiles = 1;  ///< Channel tiles for each warp.
  int blocks = 1;      ///< Blocks on each multiprocessor.
  /// Whether the loop waits for all its `wgmma`s at the end of each stage, while other warpgroups keep the
  /// tensor cores busy. A kernel with several loops needs this: otherwise the compiler reserves one loop's
  /// burst registers in all the others too.
  bool ends_each_stage = false;
  int box_tokens = tokens;  ///< The tokens that a box has room for.

  /// The same tile, multiplying only the first `width` tokens of each box.
  [[nodiscard]] constexpr WgmmaTile narrowed(int width) const {
    return {width, warpgroups, warp_tiles, blocks, ends_each_stage, box_tokens};
  }

  [[nodiscard]] constexpr int octets() const { return tokens / octet_tokens; }

  [[nodiscard]] constexpr LoopTraits traits(DType activation_dtype, InputForm input, RecordKind records,
                                            bool rounds_weights = false) const {
    return {.instruction = Instruction::wgmma,
            .activation_dtype = activation_dtype,
            .input = input,
            .records = records,
            .tokens = tokens,
            .consumer_warps = warpgroups * warpgroup_warps,
            .team_warps = warpgroup_warps,
            .warp_tiles = warp_tiles,
            .blocks_per_multiprocessor = blocks,
            .has_fixed_tile = true,
            .is_persistent = true,
            .moves_registers = true,
            .rounds_weights = rounds_weights};
  }
};

/// Releases the stages of a patch unread. The warp still waits for each to be filled, or it could release a
/// stage a whole pass over the ring too early.
__device__ __forceinline__ void skip_stages(Ring& ring, int input_tiles, int depth, int stage_depth) {
#pragma unroll 1
  for (int left = input_tiles; left > depth; left -= stage_depth, ring.advance()) {
    ring.wait_for_weights();
    ring.wait_for_activations();
    ring.release();
  }
}

/// The base of the `wgmma` loops, which works out a warp's share of the patch. A warp whose tiles lie past
/// the patch multiplies stale bytes, unless its whole warpgroup skips the patch. It never stores those
/// accumulators.
template <WgmmaTile Tile>
class WgmmaShare {
 public:
  __device__ __forceinline__ WgmmaShare(const ProductParams& params, const Patch& patch, int warp)
      : params_(params), patch_(patch), warp_(warp), share_(share_of(params, patch, warp)) {}

  [[nodiscard]] __device__ __forceinline__ const WarpShare& share() const { return share_; }

 protected:
  /// Returns how many input tiles the main loop must multiply. If the warpgroup has no channel tiles, this
  /// skips the patch's stages and returns 0.
  [[nodiscard]] __device__ __forceinline__ int take_part(Ring& ring) const {
    const int tiles_before_warpgroup = share_.tiles.begin - warp_ % warpgroup_warps * Tile.warp_tiles;
    const bool sits_out =
        Tile.box_tokens >= least_tapered_tokens && tiles_before_warpgroup >= patch_.channel_tiles.count;
    if (sits_out) skip_stages(ring, patch_.input_tiles.count, share_.depth, stage_depth());
    return sits_out ? 0 : patch_.input_tiles.count;
  }

  [[nodiscard]] __device__ __forceinline__ const ProductParams& params() const { return params_; }
  [[nodiscard]] __device__ __forceinline__ int depth() const { return share_.depth; }
  [[nodiscard]] __device__ __forceinline__ int stage_depth() const { return params_.schedule.stage_depth; }
  /// `tile` counts from the warp's first channel tile.
  [[nodiscard]] __device__ __forceinline__ TileAddress tile_in(const Ring& ring, int tile) const {
    return ring.tile(params_.weights, share_.depth, share_.tiles.begin + tile);
  }

 private:
  static __device__ __forceinline__ WarpShare share_of(const ProductParams& params, const Patch& patch,
                                                       int warp) {
    constexpr int consumer_warps = Tile.warpgroups * warpgroup_warps;
    const int warps_at_depth = consumer_warps >> (__ffs(params.schedule.stage_depth) - 1);
    const int depth = warp * params.schedule.stage_depth / consumer_warps;
    const int first_tile = (warp - depth * warps_at_depth) * Tile.warp_tiles;
    return {depth, {first_tile, std::min(int{Tile.warp_tiles}, patch.channel_tiles.count - first_tile)}};
  }

  const ProductParams& params_;
  const Patch& patch_;
  int warp_;
  WarpShare share_;
};

/// The loop uses an index, because the compiler does not unroll a range-based loop over the first part of a
/// longer array.
template <int Octets>
__device__ __forceinline__ void pin(Accumulator (&accumulators)[Octets]) {
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) pin(accumulators[octet]);  // NOLINT(modernize-loop-convert)
}

}  // namespace garfish::detail::gpu
