#include "cuda/tactics/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "core/sizes.hpp"

// The constants were fitted to the times of chained calls on an H100 SXM, by least squares and then for how
// much slower the estimate's choice was than the best tactic. Other GPUs use them too, with their own
// multiprocessor count and bandwidth.

namespace garfish::detail::gpu {
namespace {

constexpr double clocks_per_us = 1750;

/// Clocks of a multiprocessor that a family spends on one tile, and that one warp needs for one stage.
struct LoopCosts {
  double tile;
  double stage_latency;
};
constexpr LoopCosts decode_costs{.tile = 43, .stage_latency = 397};
constexpr LoopCosts batch_costs{.tile = 54, .stage_latency = 358};
constexpr double tensor_clocks_per_tile_and_token = 1.03;
constexpr double loader_clocks_per_row = 207;
constexpr double load_latency_clocks = 1690;

constexpr double call_us = 0.42;
constexpr double no_room_for_next_kernel_us = 0.51;
constexpr double cluster_us = 0.76;
constexpr double crowded_cluster_us_per_peer = 0.17;
constexpr double partial_fragment_us = 0.021;

/// Limits that overlap, but not perfectly. The higher the power, the nearer this is to the largest.
double soft_maximum(std::initializer_list<double> limits, double power) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, power);
  return std::pow(sum, 1 / power);
}

/// The work of converting a tile, against that for symmetric int4 and bf16.
double conversion_work(const Kernel& kernel, const Scheme& scheme) {
  const double width = scheme.weight_bits() == 8 ? 1.16 : 1;
  if (kernel.records == fine_records) return 1.54 * width;
  return kernel.records.symmetric && kernel.activation_dtype == DType::bf16 ? width : 1.2 * width;
}

/// How the busiest multiprocessor gets through its patches.
struct Occupancy {
  double rounds;
  double patches;
  double concurrent;

  Occupancy(const KernelTactic& tactic, const Geometry& geometry, const GpuProperties& gpu) {
    const int blocks = tactic.blocks_per_multiprocessor;
    rounds = static_cast<double>(
        ceil_div(geometry.patches, tactic.kernel.clusters_at_once[tactic.split] * blocks));
    // Blocks that share multiprocessors also reach those which whole clusters leave over.
    const auto even_share =
        static_cast<double>(ceil_div(geometry.patches * tactic.split, gpu.multiprocessors));
    patches = blocks == 1 ? rounds : std::max(even_share, 2 * rounds - 1);
    concurrent = std::min<double>(patches, blocks);
  }
};

/// Clocks that a multiprocessor spends on one input tile of a patch, with `concurrent` blocks hiding latency.
double row_clocks(const KernelTactic& tactic, const Geometry& geometry, const Scheme& scheme,
                  double concurrent) {
  const Kernel& kernel = tactic.kernel;
  const bool is_decode = kernel.family == Family::decode;
  const LoopCosts costs = is_decode ? decode_costs : batch_costs;
  const double work = conversion_work(kernel, scheme);
  const double tiles = is_decode ? round_up(geometry.schedule.channel_tiles.largest(), tactic.warp_columns)
                                 : tactic.tile_capacity();
  const double rows_at_once = tactic.stage_rows() * concurrent;
  return soft_maximum({tiles * costs.tile * work, tiles * kernel.tokens * tensor_clocks_per_tile_and_token,
                       costs.stage_latency * work / rows_at_once, loader_clocks_per_row / concurrent,
                       load_latency_clocks / ((geometry.shared.stages - 1) * rows_at_once)},
                      2.19);
}

double adding_us(const KernelTactic& tactic, const Geometry& geometry, double concurrent) {
  if (!tactic.adds_partial_sums()) return 0;
  const int fragments = geometry.schedule.channel_tiles.largest() * tactic.kernel.tokens / octet_tokens;
  return partial_fragment_us * fragments * tactic.stage_rows() + (tactic.split > 1 ? cluster_us : 0) +
         crowded_cluster_us_per_peer * (tactic.split - 1) * (concurrent - 1);
}

}  // namespace

double estimate_us(const KernelTactic& tactic, const PackedLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens) {
  const Geometry geometry = plan_geometry(tactic, layout, tokens);
  const Occupancy occupancy(tactic, geometry, gpu);
  const double rows =
      occupancy.patches * round_up(geometry.schedule.input_tiles.largest(), tactic.stage_rows());
  const double loop_us =
      rows * row_clocks(tactic, geometry, layout.spec.scheme, occupancy.concurrent) / clocks_per_us;
  const double memory_us = static_cast<double>(layout.tile_count() * layout.tile_bytes) / gpu.bytes_per_us;
  const bool leaves_room = occupancy.concurrent < tactic.blocks_per_multiprocessor;
  return call_us + (leaves_room ? 0 : no_room_for_next_kernel_us) + soft_maximum({loop_us, memory_us}, 7.66) +
         occupancy.rounds * adding_us(tactic, geometry, occupancy.concurrent);
}

double estimate_expanded_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens) {
  constexpr double launches_us = 10;
  constexpr double cublas_clocks_per_tile_and_token = 1.2;
  const auto tiles = static_cast<double>(layout.tile_count());
  const auto rows = static_cast<double>(tokens);
  const double dense_bytes = tiles * tile_channels * tile_inputs * 2;
  const double sum_bytes = rows * layout.padded_channels() * sizeof(float);
  // Dense weights and sums are each written and then read.
  return launches_us + (tiles * layout.tile_bytes + 2 * (dense_bytes + sum_bytes)) / gpu.bytes_per_us +
         tiles * rows * cublas_clocks_per_tile_and_token / (gpu.multiprocessors * clocks_per_us);
}

}  // namespace garfish::detail::gpu
