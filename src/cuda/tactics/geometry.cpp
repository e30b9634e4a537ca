#include "cuda/tactics/geometry.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/sizes.hpp"
#include "cuda/rows/row_passes.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr int reserved_bytes = 1024;  // The system keeps this much of each block's share of shared memory.

/// The rows of a box. A decode kernel's boxes hold only the call's tokens, which leaves more of the ring for
/// weights.
int count_box_tokens(const Kernel& kernel, std::int64_t tokens) {
  return kernel.has_fixed_tile || kernel.tokens > most_decode_tokens
             ? kernel.tokens
             : static_cast<int>(std::min<std::int64_t>(tokens, kernel.tokens));
}

/// TMA fills rows past the end with zeros far more slowly than it loads real ones. So blocks get about equal
/// numbers of tokens, and only the last of several can reach past the end. The count is rounded up because a
/// block's group scales must be aligned to 16 bytes.
int count_block_tokens(std::int64_t tokens, std::int64_t token_blocks) {
  return static_cast<int>(token_blocks <= 1 ? tokens
                                            : round_up(ceil_div(tokens, token_blocks), group_token_multiple));
}

int partial_sum_bytes(const KernelTactic& tactic, int patch_tiles) {
  if (!tactic.adds_partial_sums()) return 0;
  const int octets = tactic.kernel.tokens / octet_tokens;
  const int parcel_octets = octets_per_parcel(octets);
  const int owned_fragments = ceil_div(patch_tiles * octets / parcel_octets, tactic.split) * parcel_octets;
  return owned_fragments * tactic.split * tactic.stage_depth() * accumulator_bytes;
}

/// One lane arrives for a warp, after the others' accesses. compute-sanitizer's racecheck does not follow
/// that order, and would report each of theirs.
int count_arriving_lanes() {
  static const int lanes = [] {
    const char* value = secure_getenv("GARFISH_RACECHECK");
    return value != nullptr && std::string_view(value) == "1" ? warp_lanes : 1;
  }();
  return lanes;
}

/// The result exceeds the budget if the partial sums do not fit; `fits` checks that.
SharedLayout lay_out_shared(const KernelTactic& tactic, const PackedLayout& layout, int patch_tiles,
                            int box_tokens) {
  const StageShape stage{.input = tactic.kernel.input,
                         .stage_depth = tactic.stage_depth(),
                         .tiles = tactic.kernel.has_fixed_tile ? tactic.tile_capacity() : patch_tiles,
                         .box_tokens = box_tokens};
  SharedLayout shared =
      lay_out_ring(layout, stage, ring_offset, tactic.shared_budget - patch_tiles * tile_epilogue_bytes);
  shared.epilogue_offset =
      std::max(shared.epilogue_offset, ring_offset + partial_sum_bytes(tactic, patch_tiles));
  return shared;
}

/// The fewest blocks that hold the channels, or more if those would leave multiprocessors idle. An idle one
/// is not just wasted: the next kernel would put two blocks on it, and run at half speed there.
int count_channel_blocks(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t token_blocks) {
  const int at_once = tactic.clusters_at_once();
  const int least = ceil_div(layout.channel_tiles, tactic.tile_capacity() * tactic.cluster_patches());
  const int filling = token_blocks == 1 ? round_up(least, at_once) : static_cast<int>(at_once / token_blocks);
  return std::clamp(filling, least, layout.channel_tiles / tactic.cluster_patches());
}

/// Tapering needs whole rounds of blocks, and the last channels in the last round. Row-major weights have
/// tensor maps for only two sizes of patch.
bool can_taper(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t token_blocks) {
  return tactic.kernel.tokens >= least_tapered_tokens && tactic.blocks_per_multiprocessor == 1 &&
         token_blocks * tactic.kernel.tokens <= band_tokens && is_tiled(layout.spec.scheme);
}

struct ChannelCut {
  int blocks;
  TaperedSplit tiles;
};

/// A warpgroup takes as long for one channel tile as for its full share, but no time if it has none. So this
/// tapers: all rounds but the last get full patches, provided that the last round's patches are then small
/// enough to leave a warpgroup idle.
ChannelCut cut_channels(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t token_blocks) {
  const int patches = tactic.cluster_patches();
  const int blocks = count_channel_blocks(tactic, layout, token_blocks);
  const ChannelCut even{blocks, {layout.channel_tiles, blocks * patches}};
  if (!can_taper(tactic, layout, token_blocks)) return even;

  const auto blocks_in = [&](std::int64_t rounds) {
    return static_cast<int>(rounds * tactic.clusters_at_once() / token_blocks);
  };
  const std::int64_t rounds = ceil_div(blocks * token_blocks, tactic.clusters_at_once());
  const int full = blocks_in(rounds - 1);
  const int tiles_left = layout.channel_tiles - full * patches * tactic.tile_capacity();
  const int narrow = std::min(blocks_in(rounds) - full, tiles_left / patches);
  if (full == 0 || narrow < 1) return even;
  const TaperedSplit tapered(layout.channel_tiles, narrow * patches, full * patches, tactic.tile_capacity());
  const bool spares_a_warpgroup = tapered.rest().largest() <= tactic.tile_capacity() - tactic.team_tiles();
  return spares_a_warpgroup ? ChannelCut{full + narrow, tapered} : even;
}

/// About 32 KiB on each multiprocessor keep an H100's DRAM busy. A block that has one to itself can ask for
/// more, since no other kernel waits behind it there. `patch_bytes` is the size of a patch's weights for one
/// input tile.
int count_stages_in_flight(const KernelTactic& tactic, int patch_bytes, int stages) {
  const int bytes = tactic.blocks_per_multiprocessor == 1 ? 48 << 10 : 28 << 10;
  const int stage_bytes = tactic.stage_depth() * patch_bytes;
  return std::clamp((bytes + stage_bytes / 2) / stage_bytes, 2, stages);
}

}  // namespace

int shared_budget(const GpuProperties& gpu, int blocks_per_multiprocessor) {
  const int bytes = gpu.shared_bytes_per_multiprocessor - row_pass_shared_bytes;
  return std::min(bytes / blocks_per_multiprocessor - reserved_bytes, gpu.shared_bytes_per_block);
}

int over_half_shared_bytes(const GpuProperties& gpu) {
  constexpr int allocation_bytes = 128;
  return gpu.shared_bytes_per_multiprocessor / 2 + allocation_bytes - reserved_bytes;
}

SharedLayout lay_out_ring(const PackedLayout& layout, const StageShape& stage, int begin, int end) {
  const auto [input, depth, tiles, box_tokens] = stage;
  const int box_bytes = box_tokens * box_row_bytes;
  const bool has_group_scales = input.is_fp8() && has_fp8_groups(layout.spec.scheme.input_rounding);
  const int activation_bytes = tile_boxes(input) * box_bytes;
  const int weight_bytes = tiles * layout.tile_bytes;
  const int scale_bytes = layout.has_tile_scales() ? tiles * tile_scale_bytes : 0;
  const int group_scale_bytes = has_group_scales ? box_tokens * int{sizeof(float)} : 0;
  const int factor_bytes = input.applies_pre_scale ? tile_pre_scale_bytes : group_scale_bytes;
  const int stages = std::min(
      (end - begin) / (depth * (activation_bytes + weight_bytes + scale_bytes + factor_bytes)), max_stages);
  int next = begin;
  const auto region = [&](int depth_bytes) {
    const int stage_bytes = stage.stage_depth * depth_bytes;
    return RingRegion{std::exchange(next, next + stages * stage_bytes), stage_bytes, depth_bytes};
  };
  return {.stages = stages,
          .box_bytes = box_bytes,
          .activations = region(activation_bytes),
          .weights = region(weight_bytes),
          .tile_scales = region(scale_bytes),
          .input_factors = region(factor_bytes),
          .epilogue_offset = next,
          .arriving_lanes = count_arriving_lanes()};
}

Geometry plan_geometry(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t tokens) {
  const std::int64_t token_blocks = ceil_div(tokens, tactic.kernel.tokens);
  const auto [channel_blocks, channel_tiles] =
      cut_channels(tactic, layout, tactic.fixed_patches ? 1 : token_blocks);
  const std::int64_t patches = channel_blocks * token_blocks;
  const std::int64_t resident = std::int64_t{tactic.clusters_at_once()} * tactic.blocks_per_multiprocessor;
  const std::int64_t clusters = tactic.adds_partial_sums() ? patches : std::min(patches, resident);
  const EvenSplit input_tiles(layout.input_tiles, tactic.split);
  const SharedLayout shared =
      lay_out_shared(tactic, layout, channel_tiles.largest(), count_box_tokens(tactic.kernel, tokens));
  return {.schedule = {.channel_tiles = channel_tiles,
                       .input_tiles = input_tiles,
                       .channel_blocks = channel_blocks,
                       .token_blocks = static_cast<int>(token_blocks),
                       .block_tokens = count_block_tokens(tokens, token_blocks),
                       .split = tactic.split,
                       .split_reciprocal = ceil_div(1 << 16, tactic.split),
                       .stage_depth = tactic.stage_depth(),
                       .clusters = static_cast<int>(clusters),
                       .stages_in_flight = count_stages_in_flight(
                           tactic, channel_tiles.largest() * layout.tile_bytes, shared.stages),
                       .releases_early = clusters == patches &&
                                         input_tiles.largest() <= shared.stages * tactic.stage_depth(),
                       .paired = tactic.paired},
          .shared = shared,
          .shared_bytes = shared.epilogue_offset + channel_tiles.largest() * tile_epilogue_bytes,
          .patches = patches};
}

/// The last round of patches is seldom full, so fewer blocks need no more rounds.
void leave_room(Geometry& geometry) {
  Schedule& schedule = geometry.schedule;
  const std::int64_t rounds = ceil_div(geometry.patches, schedule.clusters);
  if (rounds == 1) return;
  schedule.clusters = static_cast<int>(ceil_div(geometry.patches, rounds));
  schedule.releases_early = true;
}

bool fits(const KernelTactic& tactic, const PackedLayout& layout) {
  const LoadedKernel& kernel = tactic.kernel;
  if (tactic.clusters_at_once() == 0 || tactic.split > layout.input_tiles) return false;
  if (tactic.paired && layout.channel_tiles <= tactic.tile_capacity()) return false;
  const int patch_tiles = std::min(tactic.tile_capacity(), layout.channel_tiles);
  const SharedLayout shared = lay_out_shared(tactic, layout, patch_tiles, kernel.tokens);
  // A `wgmma` loop holds a stage until it has started on the next, so it cannot run on fewer than two.
  return shared.stages >= 2 &&
         shared.epilogue_offset + patch_tiles * tile_epilogue_bytes <= tactic.shared_budget;
}

}  // namespace garfish::detail::gpu
