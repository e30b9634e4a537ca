#include "cuda/tactics/routed_cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "backend/expected_load.hpp"
#include "backend/row_pass.hpp"
#include "cuda/tactics/cost_model.hpp"

// The constants were fitted to the times of all tactics for the experts of nine public models, from 1 to 4096
// tokens, on an H100 and an H200: by least squares, and then for how much slower the estimate's choice was
// than the best tactic. So they rank tactics well, but need not be what each part takes alone.

namespace garfish::detail::gpu {
namespace {

constexpr ConversionWork conversion_work{.dense = 2.14,
                                         .for_fp8 = 1.15,
                                         .fp8 = 1.7,
                                         .nvfp4 = 1.35,
                                         .mxfp4 = 1.25,
                                         .two_steps = 1.14,
                                         .mma_two_steps = 1.14,
                                         .fine = 1.45,
                                         .int8 = 1.15};
/// Clocks of a multiprocessor that a main loop spends on one tile.
struct TileClocks {
  double converting;
  double for_each_token;
  double stage_latency = 0;  ///< The fixed cost of a stage, however few tiles it has.
};
constexpr TileClocks mma_clocks{.converting = 40.1, .for_each_token = 0, .stage_latency = 130};
constexpr TileClocks wgmma_clocks{.converting = 38.3, .for_each_token = 0.71};
constexpr TileClocks fp8_clocks{.converting = 34, .for_each_token = 0.72, .stage_latency = 82};
constexpr TileClocks block_scaled_clocks{.converting = 0, .for_each_token = 0.57, .stage_latency = 206};
constexpr double fp8_conversion_ratio = 1.1;
/// Copying many rows by `cp.async` takes more from the consumers than TMA does.
constexpr double gathering_ratio = 1.13;
constexpr double load_latency_clocks = 435;
constexpr double patch_clocks = 536;
constexpr double storing_clocks_per_tile_and_token = 1.44;
constexpr double partial_sums_clocks = 912;
/// The share of a stage's time that passes before a product is up to speed.
constexpr double filling_stages = 0.68;
/// The share of an expert's weights that each further token block must read from DRAM again.
constexpr double rereading_share = 0.5;

constexpr double launches_us = 8.2;
constexpr double sorting_us = 1.3;
constexpr double row_pass_us = 1.9;
/// Blocks that are side by side start early, but have short rings.
constexpr double side_by_side_gain_us = 1.2;
constexpr double side_by_side_ratio = 1.03;
/// How many times the routes' rows of H count as DRAM traffic: for storing and combining them, and for a copy
/// of x.
constexpr double output_trips = 3.3;
constexpr double copy_trips = 1.84;

/// A product's work under the routing of `expected_load`.
struct Load {
  double experts = 0;
  double token_blocks = 0;
  double width = 0;  ///< The mean number of tokens that a block multiplies.

  Load(const Kernel& kernel, BlockCut cut, const Mixture& mixture, std::int64_t tokens) {
    for (const auto& [count, rows] : expected_load(mixture, tokens)) {
      experts += count;
      token_blocks += count * cut.blocks(rows);
      width += count * std::max(round_up(rows, cut.step), cut.blocks(rows) * kernel.least_tokens);
    }
    width /= token_blocks;
  }
};

/// Clocks that a multiprocessor spends on one input tile of a patch.
double depth_clocks(const RoutedTactic& tactic, const Scheme& scheme, int stages, double tiles,
                    double width) {
  const Kernel& kernel = tactic.kernel;
  const bool is_mma = kernel.instruction == Instruction::mma;
  TileClocks clocks = kernel.has_token_rows ? block_scaled_clocks : fp8_clocks;
  double work = 1;
  if (!kernel.input.is_fp8()) {
    clocks = is_mma ? mma_clocks : wgmma_clocks;
    work = conversion_work.of(kernel, scheme) *
           (scheme.weight_type == WeightType::fp8 ? fp8_conversion_ratio : 1);
  }
  const double latency = clocks.stage_latency * work + load_latency_clocks / (stages - 1);
  return tiles * (clocks.converting * work + clocks.for_each_token * width) +
         latency / (tactic.stage_depth * tactic.blocks_per_multiprocessor);
}

double product_us(const RoutedTactic& tactic, const PackedLayout& layout, const Mixture& mixture,
                  const GpuProperties& gpu, std::int64_t tokens, bool gathers) {
  const RoutedGeometry geometry = plan_geometry(tactic, layout, mixture, tokens);
  const Load load(tactic.kernel, tactic.block_cut(tokens), mixture, tokens);
  const TileCut& cut = geometry.tile_cut;
  const int token_blocks = std::max(static_cast<int>(std::lround(load.token_blocks)), 1);
  const int parts = cut.parts(token_blocks);
  const int rounds = ceil_div(token_blocks * parts, cut.grid_blocks);
  // Over several rounds, a block gets both the larger patches and the smaller.
  const double tiles = cut.unit * (rounds > 2 ? 1.0 * cut.units / parts : ceil_div(cut.units, parts));
  const double slowed = gathers && tactic.kernel.tokens > most_unboxed_tokens ? gathering_ratio : 1;
  const double clocks =
      tactic.blocks_per_multiprocessor *
      depth_clocks(tactic, layout.spec.scheme, geometry.shared.stages, tiles, load.width * slowed);
  const double overhead = patch_clocks + storing_clocks_per_tile_and_token * tiles * load.width +
                          (tactic.stage_depth > 1 ? partial_sums_clocks : 0);
  const double loop_us =
      rounds * (round_up(layout.input_tiles, tactic.stage_depth) * clocks + overhead) / clocks_per_us;
  const double reads = load.experts + rereading_share * (load.token_blocks - load.experts);
  const double memory_us =
      reads * static_cast<double>(layout.tile_count() * layout.tile_bytes) / gpu.bytes_per_us;
  return soft_maximum({loop_us, memory_us}, 6.28) +
         filling_stages * tactic.stage_depth * clocks / clocks_per_us;
}

}  // namespace

double estimate_us(const ExpertsTactic& tactic, const ExpertsLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens) {
  const ExpertsSpec& spec = layout.spec;
  const std::int64_t routes = tokens * spec.mixture.top_k;
  double us = product_us(tactic.up, layout.up, spec.mixture, gpu, tokens, !tactic.copies_rows) +
              product_us(tactic.down, layout.down, spec.mixture, gpu, tokens, false);
  if (tactic.sharing == Sharing::side_by_side) us = side_by_side_ratio * us - side_by_side_gain_us;

  const double rows_us = 2.0 * static_cast<double>(routes * spec.hidden_size()) / gpu.bytes_per_us;
  const bool passes_up = tactic.copies_rows || always_needs_row_pass(spec.up, tactic.up.kernel.input);
  const bool passes_down = always_needs_row_pass(spec.down, tactic.down.kernel.input);
  return launches_us + us + (routes > most_warp_sorted_routes || tactic.copies_rows ? sorting_us : 0) +
         (passes_up ? row_pass_us : 0) + (passes_down ? row_pass_us : 0) +
         (output_trips + (tactic.copies_rows ? copy_trips : 0)) * rows_us;
}

}  // namespace garfish::detail::gpu
