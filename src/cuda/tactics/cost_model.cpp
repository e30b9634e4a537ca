#include "cuda/tactics/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "core/sizes.hpp"

// The constants were fitted to times of chained calls on an H100 SXM; docs/performance.md has the shapes.
// Other GPUs use them too, with their own multiprocessor count and bandwidth.

namespace garfish::detail::gpu {
namespace {

constexpr double clocks_per_us = 1750;
constexpr double share_of_peak_bandwidth = 0.95;

/// Clocks of a multiprocessor that a family spends on one tile, and that one warp needs for one stage.
struct LoopCosts {
  double tile;
  double stage_latency;
};
constexpr LoopCosts decode_costs{.tile = 44, .stage_latency = 505};
constexpr LoopCosts batch_costs{.tile = 56, .stage_latency = 393};
constexpr double loaded_bytes_per_clock = 70;
constexpr double loader_clocks_per_row = 150;
constexpr double load_latency_clocks = 1500;

constexpr double call_us = 1.3;
constexpr double no_overlap_us = 0.5;
constexpr double cluster_us = 0.1;
constexpr double partial_fragment_us = 0.024;

/// Limits that overlap, but not perfectly. The higher the power, the nearer this is to the largest.
double soft_maximum(std::initializer_list<double> limits, double power) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, power);
  return std::pow(sum, 1 / power);
}

/// The work of converting a tile, against that for symmetric bf16.
double conversion_work(const Kernel& kernel) {
  if (kernel.records == fine_records) return 2;
  return kernel.records.symmetric && kernel.activation_dtype == DType::bf16 ? 1 : 1.3;
}

double memory_us(double bytes, const GpuProperties& gpu) {
  return bytes / (gpu.peak_bytes_per_us * share_of_peak_bandwidth);
}

/// Clocks that a multiprocessor spends on one input tile of a patch, with `concurrent` blocks hiding latency.
double row_clocks(const KernelTactic& tactic, const Geometry& geometry, int tile_bytes, std::int64_t tokens,
                  double concurrent) {
  const Kernel& kernel = tactic.kernel;
  const bool is_decode = kernel.family == Family::decode;
  const LoopCosts costs = is_decode ? decode_costs : batch_costs;
  const int tiles = geometry.schedule.channel_tiles.largest();
  const double computed_tiles = is_decode ? round_up(tiles, tactic.warp_columns) : tactic.tile_capacity();
  const double rows_at_once = tactic.stage_rows() * concurrent;
  const auto bytes = static_cast<double>(std::int64_t{tiles} * tile_bytes +
                                         std::min<std::int64_t>(tokens, kernel.tokens) * tile_inputs * 2);
  return soft_maximum({computed_tiles * costs.tile * conversion_work(kernel),
                       computed_tiles * kernel.tokens,  // Tensor cores take a clock for a tile and a token.
                       costs.stage_latency * conversion_work(kernel) / rows_at_once,
                       bytes / loaded_bytes_per_clock, loader_clocks_per_row / concurrent,
                       load_latency_clocks / ((geometry.shared.stages - 1) * rows_at_once)},
                      2.5);
}

}  // namespace

double estimate_us(const KernelTactic& tactic, const PackedLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens) {
  const Geometry geometry = plan_geometry(tactic, layout, tokens);
  const bool shares = tactic.blocks_per_multiprocessor > 1;
  // Blocks that share multiprocessors reach those which whole clusters leave over.
  const auto patches_each =
      static_cast<double>(shares ? ceil_div(geometry.patches * tactic.split, gpu.multiprocessors)
                                 : ceil_div(geometry.patches, tactic.kernel.clusters_at_once[tactic.split]));
  const double concurrent = std::min<double>(patches_each, tactic.blocks_per_multiprocessor);
  const int rows = round_up(geometry.schedule.input_tiles.largest(), tactic.stage_rows());
  const double loop_us = patches_each * rows *
                         row_clocks(tactic, geometry, layout.tile_bytes, tokens, concurrent) / clocks_per_us;

  const int fragments = geometry.schedule.channel_tiles.largest() * tactic.kernel.tokens / octet_tokens;
  const double adding_us =
      (tactic.split > 1 ? cluster_us : 0) +
      (tactic.adds_partial_sums() ? partial_fragment_us * fragments * tactic.stage_rows() : 0);
  return soft_maximum({loop_us, memory_us(static_cast<double>(layout.epilogue_offset), gpu)}, 6) +
         adding_us * std::ceil(patches_each / concurrent) + call_us + (shares ? 0 : no_overlap_us);
}

double estimate_expanded_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens) {
  constexpr double launches_us = 10;
  constexpr double cublas_clocks_per_tile_and_token = 1.2;
  const auto tiles = static_cast<double>(layout.tile_count());
  const auto rows = static_cast<double>(tokens);
  const double dense_bytes = tiles * tile_channels * tile_inputs * 2;
  const double sum_bytes = rows * layout.padded_channels() * sizeof(float);
  // Dense weights and sums are each written and then read.
  return launches_us + memory_us(tiles * layout.tile_bytes + 2 * (dense_bytes + sum_bytes), gpu) +
         tiles * rows * cublas_clocks_per_tile_and_token / (gpu.multiprocessors * clocks_per_us);
}

}  // namespace garfish::detail::gpu
