#include "cuda/tactics/geometry.hpp"

#include <algorithm>
#include <bit>

#include "core/sizes.hpp"

namespace garfish::detail::gpu {
namespace {

/// What a block needs of shared memory for a patch of this size.
struct SharedNeeds {
  int activation_stage_bytes;
  int weight_stage_bytes;
  int partial_sum_bytes;
  int epilogue_bytes;

  SharedNeeds(const KernelTactic& tactic, const PackedLayout& layout, int patch_tiles, int patch_tokens) {
    const int depth = tactic.stage_depth();
    const bool is_decode = tactic.kernel.family == Family::decode;
    // The batch kernel reads whole tiles of both, whatever part of them the patch has.
    activation_stage_bytes =
        is_decode ? depth * patch_tokens * decode_token_bytes : tactic.kernel.tokens * tile_inputs * 2;
    weight_stage_bytes = depth * (is_decode ? patch_tiles : tactic.tile_capacity()) * layout.tile_bytes;
    const int owned_fragments = ceil_div(patch_tiles * ceil_div(patch_tokens, octet_tokens), tactic.split);
    partial_sum_bytes =
        is_decode || tactic.split > 1 ? owned_fragments * tactic.split * depth * sum_fragment_bytes : 0;
    epilogue_bytes = patch_tiles * tile_epilogue_bytes;
  }

  [[nodiscard]] int stage_bytes() const { return activation_stage_bytes + weight_stage_bytes; }
};

/// The fewest blocks that hold the channels, or more if they would leave multiprocessors idle. Those would
/// not just be wasted: the next kernel would put two blocks on each, and run at half speed there.
int count_channel_blocks(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t token_blocks) {
  const auto filling =
      static_cast<int>(tactic.waves * tactic.kernel.clusters_at_once[tactic.split] / token_blocks);
  const int least = ceil_div(layout.channel_tiles, tactic.tile_capacity());
  if (tactic.knob & 8) return least;
  return std::clamp(filling, least, layout.channel_tiles);
}

}  // namespace

Geometry plan_geometry(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t tokens) {
  const LoadedKernel& kernel = tactic.kernel;
  const std::int64_t token_blocks = ceil_div(tokens, kernel.tokens);
  const int channel_blocks = count_channel_blocks(tactic, layout, token_blocks);
  const Schedule schedule{.channel_tiles = {layout.channel_tiles, channel_blocks},
                          .input_tiles = {layout.input_tiles, tactic.split},
                          .channel_blocks = channel_blocks,
                          .token_blocks = static_cast<int>(token_blocks),
                          .split = tactic.split,
                          .warp_columns = tactic.warp_columns};
  const std::int64_t patches = channel_blocks * token_blocks;
  const bool is_persistent = kernel.family == Family::batch && tactic.split == 1;

  const SharedNeeds needs(tactic, layout, schedule.channel_tiles.largest(),
                          static_cast<int>(std::min<std::int64_t>(tokens, kernel.tokens)));
  const int stages = std::clamp(
      (std::min(kernel.shared_budget, tactic.ring_limit) - needs.epilogue_bytes) / needs.stage_bytes(), 2,
      max_stages);
  const int epilogue_offset = std::max(stages * needs.stage_bytes(), needs.partial_sum_bytes);
  return {.schedule = schedule,
          .shared = {stages, needs.activation_stage_bytes, needs.weight_stage_bytes, epilogue_offset},
          .shared_bytes = (tactic.knob & 16) ? kernel.shared_budget : epilogue_offset + needs.epilogue_bytes,
          .patches = patches,
          .clusters = is_persistent
                          ? std::min<std::int64_t>(patches, tactic.waves * kernel.clusters_at_once[1])
                          : patches};
}

bool fits(const KernelTactic& tactic, const PackedLayout& layout) {
  if (tactic.kernel.clusters_at_once[tactic.split] == 0 || tactic.split > layout.input_tiles) return false;
  const SharedNeeds needs(tactic, layout, std::min(tactic.tile_capacity(), layout.channel_tiles),
                          tactic.kernel.tokens);
  // The batch kernel holds a stage until it has started on the next, so it cannot run on fewer than two.
  return std::max(2 * needs.stage_bytes(), needs.partial_sum_bytes) + needs.epilogue_bytes <=
         tactic.kernel.shared_budget;
}

PackedWeights kernel_view(const PackedLayout& layout, const std::byte* packed, bool settled) {
  return {.tiles = packed,
          .epilogues = layout.epilogues(packed),
          .input_tile_stride = layout.tile_offset(0, 1),
          .tile_bytes = layout.tile_bytes,
          .record_bytes = layout.record_bytes,
          .record_step_shift = std::countr_zero(static_cast<unsigned>(layout.record_inputs() / step_inputs)),
          .zero_kind = layout.spec.scheme.zero_kind,
          .settled = settled};
}

}  // namespace garfish::detail::gpu
