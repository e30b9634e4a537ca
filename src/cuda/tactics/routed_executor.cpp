#include "cuda/tactics/routed_executor.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "core/errors.hpp"
#include "cuda/launch.hpp"
#include "cuda/tactics/geometry.hpp"
#include "cuda/tactics/kernel_operands.hpp"
#include "cuda/tactics/plain_experts.hpp"
#include "cuda/tactics/routed_cost_model.hpp"
#include "cuda/tensor_map.hpp"

namespace garfish::detail::gpu {
namespace {

/// Runs each projection with one launch of `routed_kernel`.
class RoutedExecutor final : public ExpertsExecutor {
 public:
  RoutedExecutor(const GpuProperties& gpu, const ExpertsLayout& layout, const ExpertsTactic& tactic,
                 Target target)
      : gpu_(gpu), layout_(layout), tactic_(tactic), target_(target) {
    if (target == Target::hopper) encode_.emplace();
  }

  [[nodiscard]] std::string name() const override {
    constexpr std::string_view sharings[] = {"", ", half SM", ", side by side"};
    const Kernel& kernel = tactic_.up.kernel;
    return concat(family_name(), kernel.tokens, ", warps ", tactic_.up.warp_columns(), "x",
                  tactic_.up.stage_depth, " and ", tactic_.down.warp_columns(), "x", tactic_.down.stage_depth,
                  sharings[static_cast<int>(tactic_.sharing)], tactic_.copies_rows ? ", copied rows" : "");
  }

  [[nodiscard]] double estimated_us(std::int64_t tokens) const override {
    return estimate_us(tactic_, layout_, gpu_, tokens);
  }

  /// The routing decides which patch a row is in, but all patches add in the same order.
  [[nodiscard]] std::string summation_order() const override {
    return concat(family_name(), tactic_.up.stage_depth, " ", tactic_.down.stage_depth);
  }

  [[nodiscard]] ExpertsTraits traits() const override {
    return {.up_input = tactic_.up.kernel.input,
            .down_input = tactic_.down.kernel.input,
            .gathers = !tactic_.copies_rows,
            .most_unsorted_routes = most_warp_sorted_routes,
            .overlaps = target_ == Target::hopper};
  }

  [[nodiscard]] BlockCut block_cut(std::int64_t tokens) const override {
    return tactic_.up.block_cut(tokens);
  }

  void run(const RoutedProduct& product) const override {
    const RoutedTactic& tactic = product.projection == Projection::up ? tactic_.up : tactic_.down;
    const PackedLayout& layout = layout_.of(product.projection);
    const std::int64_t tokens = product.routes.given.ids.rows;
    const RoutedGeometry geometry = plan_geometry(tactic, layout, layout_.spec.mixture, tokens);
    require(most_token_blocks(layout_.spec.mixture, block_cut(tokens), tokens) * geometry.tile_cut.units <=
                std::numeric_limits<int>::max() / 2,
            "cannot run ", tokens, " rows of this layer in one call");

    const DeviceScope scope(gpu_.index);
    RoutedParams params = params_of(product, tactic, geometry);
    RoutedMaps maps{};
    if (encode_ && params.copies_boxes) maps.activations = encode_->activations(params.product);
    if (encode_ && !is_tiled(layout.spec.scheme)) {
      maps.weights =
          encode_->row_major_weights(layout, params.product.weights.tiles, geometry.tile_cut.unit,
                                     layout_.offset(layout_.spec.mixture.experts - 1, Projection::up));
    }
    launch_kernel(tactic.kernel.function,
                  {.grid = dim3(static_cast<unsigned>(geometry.tile_cut.grid_blocks)),
                   .threads = tactic.kernel.threads(),
                   .shared_bytes = geometry.shared_bytes,
                   .dependent = product.dependent,
                   .stream = product.stream},
                  params, maps);
  }

 private:
  [[nodiscard]] std::string family_name() const {
    const bool is_fp8 = tactic_.up.kernel.input.is_fp8() || tactic_.down.kernel.input.is_fp8();
    return concat(target_ == Target::hopper ? "" : "portable ", is_fp8 ? "FP8 " : "",
                  tactic_.up.kernel.has_token_rows ? "block-scaled " : "",
                  tactic_.up.kernel.instruction == Instruction::mma ? "decode " : "batch ");
  }

  [[nodiscard]] Handover handover_of(const RoutedProduct& product) const {
    // For each multiprocessor. DRAM delivers that much to all of them in 2 or 3 microseconds.
    constexpr int handover_bytes = 64 << 10;
    const PackedLayout& down = layout_.down;
    const TileCut cut =
        plan_geometry(tactic_.down, down, layout_.spec.mixture, product.routes.given.ids.rows).tile_cut;
    return {.weights = product.packed + layout_.offset(0, Projection::down),
            .expert_bytes =
                static_cast<int>(std::min<std::int64_t>(down.tile_count() * down.tile_bytes, 1 << 30)),
            .token_blocks = ceil_div(cut.grid_blocks, cut.least_parts),
            .slice_bytes = handover_bytes / tactic_.up.blocks_per_multiprocessor};
  }

  [[nodiscard]] RoutedParams params_of(const RoutedProduct& product, const RoutedTactic& tactic,
                                       const RoutedGeometry& geometry) const {
    const PackedLayout& layout = layout_.of(product.projection);
    Schedule schedule{};
    schedule.block_tokens = routed_box_tokens;
    schedule.split = 1;
    schedule.split_reciprocal = 1 << 16;
    schedule.stage_depth = tactic.stage_depth;
    schedule.stages_in_flight = geometry.stages_in_flight;
    // The rows of y are padded, so a lane may store both of its channels even where only one exists.
    Matrix y = product.y;
    if (product.finish.changes_nothing()) y.columns = round_up(y.columns, 2);
    return {.product = {.weights =
                            kernel_view(layout, product.packed + layout_.offset(0, product.projection), true),
                        .x = activations_of(product.x),
                        .y = destination_of(y, product.finish, {product.x.token_scales, nullptr}, 1),
                        .schedule = schedule,
                        .shared = geometry.shared},
            .expert_stride = layout_.expert_stride,
            .input_tiles = layout.input_tiles,
            .routes = product.routes,
            .table = product.table,
            .block_cut = block_cut(product.routes.given.ids.rows),
            .tile_cut = geometry.tile_cut,
            .queue = geometry.queue,
            .handover = product.projection == Projection::up ? handover_of(product) : Handover(),
            .is_sorted = product.is_sorted,
            .is_up = product.projection == Projection::up,
            .gathers = product.gathers,
            .copies_boxes = !product.gathers && tactic.kernel.tokens > most_unboxed_tokens};
  }

  const GpuProperties& gpu_;
  ExpertsLayout layout_;
  ExpertsTactic tactic_;
  Target target_;
  std::optional<TensorMapEncoder> encode_;  ///< On Hopper.
};

/// Whether two kernels can form one tactic. They read the same table of token blocks, so their widths must
/// match. If both projections can take FP8, either both do or neither does.
bool go_together(const Kernel& up, const Kernel& down, bool both_take_fp8) {
  return up.tokens == down.tokens && up.token_step == down.token_step &&
         up.consumer_warps == down.consumer_warps &&
         (!both_take_fp8 || up.input.is_fp8() == down.input.is_fp8());
}

/// `BlockScaledLoop` takes one scale for 64 columns of a gate, or for 128 outputs, and only finishes sigmoid
/// gates.
bool suits_token_rows(const ExpertsSpec& spec) {
  const auto shares_scales = [](const LayerSpec& layer) {
    const Scheme& scheme = layer.scheme;
    return scheme.group_size == Scheme::whole_row ||
           (scheme.group_outputs % 128 == 0 && (!layer.gate || layer.y_columns() % 64 == 0));
  };
  return shares_scales(spec.up) && shares_scales(spec.down) && Finish::of(spec.up.gate, {}).has_sigmoid();
}

/// Calls `add` with each way to run these kernels, whether or not it fits.
template <class Add>
void for_each_tactic(const GpuProperties& gpu, const LoadedKernel& up, const LoadedKernel& down,
                     const Add& add) {
  const bool is_mma = up.instruction == Instruction::mma;
  const auto most_depth = [](const Kernel& kernel) { return divides_inputs(kernel) ? kernel.teams() : 1; };
  const int half = shared_budget(gpu, 2);
  for (int up_depth = 1; up_depth <= most_depth(up); up_depth *= 2) {
    for (int down_depth = 1; down_depth <= most_depth(down); down_depth *= 2) {
      const auto with = [&](Sharing sharing, int blocks, int up_budget, int down_budget) {
        return ExpertsTactic{
            {up, up_depth, blocks, up_budget}, {down, down_depth, blocks, down_budget}, sharing};
      };
      ExpertsTactic whole = with(Sharing::none, 1, shared_budget(gpu, 1), shared_budget(gpu, 1));
      add(whole);
      whole.copies_rows = true;
      if (up.tokens > most_unboxed_tokens) add(whole);
      if (up.blocks_per_multiprocessor < 2) continue;
      add(with(Sharing::two_blocks, 2, half, half));
      const int shift = half / 8;
      if (is_mma) add(with(Sharing::side_by_side, 1, half - shift, half + shift));
    }
  }
}

}  // namespace

Executors list_executors(const GpuProperties& gpu, const ExpertsLayout& layout,
                         const LinearOptions& options) {
  const Target target = target_of(gpu, options);
  const std::vector<LoadedKernel> ups = load_kernels(gpu, layout.up, target, Family::routed);
  const std::vector<LoadedKernel> downs = load_kernels(gpu, layout.down, target, Family::routed);
  const auto takes_fp8 = [](const Kernel& kernel) { return kernel.input.is_fp8(); };
  const bool both_take_fp8 = std::ranges::any_of(ups, takes_fp8) && std::ranges::any_of(downs, takes_fp8);
  Executors executors;
  for (const LoadedKernel& up : ups) {
    for (const LoadedKernel& down : downs) {
      if (!go_together(up, down, both_take_fp8) || (up.has_token_rows && !suits_token_rows(layout.spec)))
        continue;
      for_each_tactic(gpu, up, down, [&](const ExpertsTactic& tactic) {
        if (fits(tactic.up, layout.up) && fits(tactic.down, layout.down))
          executors.push_back(std::make_unique<RoutedExecutor>(gpu, layout, tactic, target));
      });
    }
  }
  if (!executors.empty()) return executors;
  if (!layout.spec.up.scheme.is_dense() || !layout.spec.down.scheme.is_dense())
    fail(ErrorCode::unavailable, "this build has no GPU kernels for dense experts; see GARFISH_FORMATS");
  executors.push_back(make_plain_experts(gpu, layout));
  return executors;
}

}  // namespace garfish::detail::gpu
