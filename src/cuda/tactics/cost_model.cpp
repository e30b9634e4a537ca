#include "cuda/tactics/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "backend/row_pass.hpp"
#include "core/sizes.hpp"

// The constants were fitted to the times of chained calls on an H100 SXM, which `garfish tune --verbose`
// lists, by least squares and then for how much slower the estimate's choice was than the best tactic. Those
// for FP8, FP4, pairs and row passes are rougher, and were not part of that fit. Other GPUs use them
// too, with their own multiprocessor count and bandwidth.

namespace garfish::detail::gpu {
namespace {

/// Clocks of a multiprocessor that a main loop spends on one tile, and that one warp needs for one stage.
struct LoopCosts {
  double tile;
  double stage_latency;
};
constexpr LoopCosts mma_costs{.tile = 44.3, .stage_latency = 457};
constexpr LoopCosts wgmma_costs{.tile = 55.5, .stage_latency = 393};
constexpr double tensor_clocks_per_tile_and_token = 0.993;
constexpr double fp8_share = 0.55;
/// Adding a tile's FP8 product to the sums hardly overlaps with the tensor cores' work.
constexpr double fp8_adding_clocks = 38;
constexpr double row_pass_us = 1.6;
constexpr double cublas_clocks_per_tile_and_token = 1.22;
constexpr double loader_clocks_per_input_tile = 179;
constexpr double load_latency_clocks = 1640;

/// Blocks that leave half of a multiprocessor free may be placed two on one, beside an idle one. That is rare
/// in a chain of one layer. But a model has kernels that fill their multiprocessors and free them one by one,
/// so this ratio comes from timing whole blocks with benchmarks/llama_block.cu.
constexpr double doubling_up_ratio = 1.2;
constexpr double no_room_for_next_kernel_us = 1.04;
constexpr double cluster_us = 0.45;
constexpr double crowded_cluster_us_per_peer = 0.127;
constexpr double partial_fragment_us = 0.0199;
/// A pair reads a third less from L2, which saves power and so raises the clock, but is slower to start.
constexpr double paired_ratio = 0.98;
constexpr double pairing_us = 2;
/// The share of a stage's time that passes before a patch's loop is up to speed.
constexpr double filling_stages = 0.426;

/// How the busiest multiprocessor gets through its patches.
struct Occupancy {
  double rounds;
  double patches;
  double concurrent;

  Occupancy(const KernelTactic& tactic, const Geometry& geometry, const GpuProperties& gpu) {
    const int blocks = tactic.blocks_per_multiprocessor;
    rounds = static_cast<double>(ceil_div(geometry.patches, tactic.clusters_at_once() * blocks));
    // Blocks that share multiprocessors also reach those which whole clusters leave over.
    const auto even_share =
        static_cast<double>(ceil_div(geometry.patches * tactic.cluster_size(), gpu.multiprocessors));
    patches = blocks == 1 ? rounds : std::max(even_share, 2 * rounds - 1);
    concurrent = std::min<double>(patches, blocks);
  }
};

/// Clocks that a multiprocessor spends on one input tile of a patch, with `concurrent` blocks hiding latency.
double depth_clocks(const KernelTactic& tactic, const Geometry& geometry, const Scheme& scheme, double tiles,
                    double concurrent) {
  const Kernel& kernel = tactic.kernel;
  const LoopCosts costs = kernel.instruction == Instruction::mma ? mma_costs : wgmma_costs;
  const double work = conversion_work(kernel, scheme);
  const double tensor_clocks = kernel.tokens * tensor_clocks_per_tile_and_token;
  const double tiles_at_once = tactic.stage_depth() * concurrent;
  return soft_maximum(
      {tiles * costs.tile * work,
       tiles * (kernel.input.is_fp8() ? fp8_share * tensor_clocks + fp8_adding_clocks : tensor_clocks),
       costs.stage_latency * work / tiles_at_once, loader_clocks_per_input_tile / concurrent,
       load_latency_clocks / ((geometry.shared.stages - 1) * tiles_at_once)},
      2.19);
}

double adding_us(const KernelTactic& tactic, const Geometry& geometry, double concurrent) {
  if (!tactic.adds_partial_sums()) return 0;
  const int fragments = geometry.schedule.channel_tiles.largest() * tactic.kernel.tokens / octet_tokens;
  return partial_fragment_us * fragments * tactic.stage_depth() + (tactic.split > 1 ? cluster_us : 0) +
         crowded_cluster_us_per_peer * (tactic.split - 1) * (concurrent - 1);
}

}  // namespace

double soft_maximum(std::initializer_list<double> limits, double power) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, power);
  return std::pow(sum, 1 / power);
}

double conversion_work(const Kernel& kernel, const Scheme& scheme) {
  if (scheme.is_dense()) return 2.14;  // Nothing is converted, but four times the bytes come from L2.
  if (kernel.input.is_fp8()) return 1.15;
  if (scheme.weight_type == WeightType::fp8) return 1.7;
  if (!has_integer_codes(scheme)) return scheme.weight_type == WeightType::nvfp4 ? 1.35 : 1.25;
  const double width = scheme.weight_bits() == 8 ? 1.15 : 1;
  if (kernel.records == fine_records) return 1.45 * width;
  return kernel.records == symmetric_records && kernel.activation_dtype == DType::bf16 ? width : 1.14 * width;
}

double estimate_us(const KernelTactic& tactic, const PackedLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens) {
  const Geometry geometry = plan_geometry(tactic, layout, tokens);
  const Occupancy occupancy(tactic, geometry, gpu);
  const auto depth_us = [&](int tiles) {
    return depth_clocks(tactic, geometry, layout.spec.scheme, tiles, occupancy.concurrent) / clocks_per_us;
  };
  const TaperedSplit& tiles = geometry.schedule.channel_tiles;
  const double first_depth_us = depth_us(
      tactic.kernel.has_fixed_tile ? tactic.tile_capacity() : round_up(tiles.largest(), tactic.warp_columns));
  const double last_depth_us =
      tiles.tapers() ? depth_us(round_up(tiles.rest().largest(), tactic.team_tiles())) : first_depth_us;
  const double loop_us = round_up(geometry.schedule.input_tiles.largest(), tactic.stage_depth()) *
                         ((occupancy.patches - 1) * first_depth_us + last_depth_us);
  const double patch_overhead_us = filling_stages * tactic.stage_depth() * first_depth_us +
                                   adding_us(tactic, geometry, occupancy.concurrent);
  const double memory_us = static_cast<double>(layout.tile_count() * layout.tile_bytes) / gpu.bytes_per_us;
  const bool leaves_room = occupancy.concurrent < tactic.blocks_per_multiprocessor;
  const bool follows_pass = always_needs_row_pass(layout.spec, tactic.kernel.input);
  const double us = (follows_pass ? row_pass_us : 0) + (leaves_room ? 0 : no_room_for_next_kernel_us) +
                    soft_maximum({loop_us, memory_us}, 5.77) *
                        (tactic.blocks_per_multiprocessor > 1 ? doubling_up_ratio : 1) +
                    occupancy.rounds * patch_overhead_us;
  return tactic.paired ? paired_ratio * us + pairing_us : us;
}

double estimate_cublas_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens) {
  constexpr double launch_us = 3.1;
  const Scheme& scheme = layout.spec.scheme;
  const double f32_slowdown = scheme.weight_type == WeightType::tf32 ? 2 : 15;
  const double narrow_share = scheme.is_dense() ? 1 : fp8_share;
  const double clocks = static_cast<double>(layout.tile_count()) * static_cast<double>(tokens) *
                        cublas_clocks_per_tile_and_token *
                        (scheme.dtype() == DType::f32 ? f32_slowdown : narrow_share);
  const double memory_us = static_cast<double>(layout.tile_count() * layout.tile_bytes) / gpu.bytes_per_us;
  // A gate takes a row pass, which reads both halves and writes one.
  const double gate_bytes =
      1.5 * static_cast<double>(tokens * layout.spec.outputs) * byte_width(layout.spec.activation_dtype);
  const double gate_us = layout.spec.gate ? row_pass_us + gate_bytes / gpu.bytes_per_us : 0;
  return launch_us + gate_us + soft_maximum({clocks / (gpu.multiprocessors * clocks_per_us), memory_us}, 2.3);
}

double estimate_expanded_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens) {
  constexpr double launches_us = 10;
  const auto tiles = static_cast<double>(layout.tile_count());
  const auto rows = static_cast<double>(tokens);
  const double dense_bytes = tiles * tile_channels * tile_inputs * 2;
  const double sum_bytes = rows * layout.padded_channels() * sizeof(float);
  // Dense weights and sums are each written and then read.
  return launches_us + (tiles * layout.tile_bytes + 2 * (dense_bytes + sum_bytes)) / gpu.bytes_per_us +
         tiles * rows * cublas_clocks_per_tile_and_token / (gpu.multiprocessors * clocks_per_us);
}

}  // namespace garfish::detail::gpu
