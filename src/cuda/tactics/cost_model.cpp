#include "cuda/tactics/cost_model.hpp"

#include <algorithm>

#include "core/sizes.hpp"

namespace garfish::detail::gpu {

double estimate_us(const KernelTactic& tactic, const PackedLayout& layout, const GpuProperties& gpu,
                   std::int64_t tokens) {
  const Geometry geometry = plan_geometry(tactic, layout, tokens);
  const LoadedKernel& kernel = tactic.kernel;
  const auto waves = static_cast<double>(ceil_div(geometry.patches, kernel.clusters_at_once[tactic.split]));
  const int tiles = geometry.schedule.channel_tiles.largest();
  const double depth = geometry.schedule.input_tiles.largest();
  const bool is_decode = kernel.family == Family::decode;
  const int computed = is_decode ? round_up(tiles, tactic.warp_columns) : tactic.tile_capacity();
  const double compute = computed * 2 * std::max(24.0, kernel.tokens * (is_decode ? 2.0 : 0.55));
  const double loads = (tiles * layout.tile_bytes +
                        256.0 * static_cast<double>(std::min<std::int64_t>(tokens, kernel.tokens))) /
                       30;
  const double memory = static_cast<double>(layout.size) / gpu.peak_bytes_per_us;
  return std::max(memory, waves * depth * std::max(compute, loads) / 1750) + waves * (1 + 0.2 * tactic.split);
}

double estimate_expanded_us(const PackedLayout& layout, const GpuProperties& gpu, std::int64_t tokens) {
  const auto weights = static_cast<double>(layout.spec.outputs * layout.spec.inputs);
  return 10 + 4.5 * weights / gpu.peak_bytes_per_us + 2 * weights * static_cast<double>(tokens) / 4e8;
}

}  // namespace garfish::detail::gpu
