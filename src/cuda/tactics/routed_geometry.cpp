#include "cuda/tactics/routed_geometry.hpp"

#include <algorithm>

#include "core/sizes.hpp"
#include "cuda/tactics/geometry.hpp"

namespace garfish::detail::gpu {
namespace {

/// Shared memory for patches of up to this many tiles: the barriers, any partial sums, the ring, and the
/// queue.
RoutedGeometry lay_out(const RoutedTactic& tactic, const PackedLayout& layout, int tiles, int box_tokens) {
  const Kernel& kernel = tactic.kernel;
  const int sum_bytes =
      tactic.stage_depth > 1 ? tiles * tactic.stage_depth * kernel.octets() * accumulator_bytes : 0;
  const int sources_offset = int{sizeof(RoutedPatch)} + tiles * tile_epilogue_bytes;
  const int entry_bytes = sources_offset + kernel.tokens * int{sizeof(int)};
  const int queue_bytes = int{sizeof(QueueHead)} + queue_entries * entry_bytes;
  const SharedLayout shared = lay_out_ring(
      layout,
      {.input = kernel.input, .stage_depth = tactic.stage_depth, .tiles = tiles, .box_tokens = box_tokens},
      ring_offset + sum_bytes, tactic.shared_budget - queue_bytes);
  return {.tile_cut = {},
          .shared = shared,
          .queue = {.offset = shared.epilogue_offset,
                    .entry_bytes = entry_bytes,
                    .sources_offset = sources_offset},
          .shared_bytes = shared.epilogue_offset + queue_bytes,
          .stages_in_flight = 0};
}

/// The step between sizes of patch, in channel tiles: a warpgroup's share for `wgmma`, and one tile for each
/// column of warps for `mma`.
int tile_unit(const RoutedTactic& tactic) {
  return tactic.kernel.has_fixed_tile ? tactic.kernel.team_warps * tactic.kernel.warp_tiles
                                      : tactic.warp_columns();
}

TileCut cut_tiles(const RoutedTactic& tactic, const PackedLayout& layout, int capacity) {
  const int unit = tile_unit(tactic);
  const int units = ceil_div(layout.channel_tiles, unit);
  return {.tiles = layout.channel_tiles,
          .unit = unit,
          .units = units,
          .least_parts = ceil_div(units, capacity / unit),
          .grid_blocks = tactic.kernel.clusters_at_once[1] * tactic.blocks_per_multiprocessor};
}

/// The most tiles in a patch. Larger ones spend less on activations, but their stages leave the ring too
/// short.
int count_patch_tiles(const RoutedTactic& tactic, const PackedLayout& layout, int box_tokens,
                      std::int64_t token_blocks) {
  constexpr int least_stages = 3;
  int tiles = tactic.warp_columns() * tactic.kernel.warp_tiles;
  if (tactic.kernel.has_fixed_tile) return tiles;
  while (tiles > tactic.warp_columns() &&
         lay_out(tactic, layout, tiles, box_tokens).shared.stages < least_stages)
    tiles -= tactic.warp_columns();
  // With few token blocks, patches will be smaller than that in any case.
  const TileCut cut = cut_tiles(tactic, layout, tiles);
  if (token_blocks > cut.grid_blocks) return tiles;
  return ceil_div(cut.units, cut.parts(static_cast<int>(token_blocks))) * cut.unit;
}

}  // namespace

BlockCut RoutedTactic::block_cut(std::int64_t tokens) const {
  if (kernel.has_fixed_tile) return {kernel.tokens, kernel.token_step};
  // Boxes then have only the tokens that there are, which leaves more of the ring to the weights.
  return {static_cast<int>(std::min<std::int64_t>(tokens, kernel.tokens)), 1};
}

std::int64_t most_token_blocks(const Mixture& mixture, BlockCut cut, std::int64_t tokens) {
  const std::int64_t routes = tokens * mixture.top_k;
  return std::min(routes, mixture.experts + routes / cut.most_rows);
}

RoutedGeometry plan_geometry(const RoutedTactic& tactic, const PackedLayout& layout, const Mixture& mixture,
                             std::int64_t tokens) {
  const BlockCut cut = tactic.block_cut(tokens);
  const int tiles = count_patch_tiles(tactic, layout, cut.most_rows, most_token_blocks(mixture, cut, tokens));
  RoutedGeometry geometry = lay_out(tactic, layout, tiles, cut.most_rows);
  geometry.tile_cut = cut_tiles(tactic, layout, tiles);
  constexpr int bytes_in_flight = 56 << 10;  // On each multiprocessor. From 32 to 64 KiB makes no difference.
  const int bytes = bytes_in_flight / tactic.blocks_per_multiprocessor;
  geometry.stages_in_flight = std::clamp(ceil_div(bytes, geometry.shared.weights.stage_bytes), 2,
                                         std::max(geometry.shared.stages, 2));
  return geometry;
}

bool fits(const RoutedTactic& tactic, const PackedLayout& layout) {
  const Kernel& kernel = tactic.kernel;
  const int least_tiles = tactic.warp_columns() * (kernel.has_fixed_tile ? kernel.warp_tiles : 1);
  // A `wgmma` loop does not skip a last stage that has no input tile for it.
  if (kernel.has_fixed_tile && layout.input_tiles % tactic.stage_depth != 0) return false;
  return tactic.stage_depth < 2 * layout.input_tiles &&
         lay_out(tactic, layout, least_tiles, kernel.tokens).shared.stages >= 2;
}

}  // namespace garfish::detail::gpu
