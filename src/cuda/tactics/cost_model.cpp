#include "cuda/tactics/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "backend/row_pass.hpp"
#include "core/sizes.hpp"

// The constants are fitted to an H100 and an H200. Other GPUs use them too, with their own multiprocessor
// count and bandwidth.

namespace garfish::detail::gpu {
namespace {

/// What a row pass adds to a chained call with few tokens. It is measured and not fitted, since it is the
/// same for nearly all tactics of a recorded layer, so that a fit could give it any value.
constexpr double row_pass_launch_us = 1.7;

const LoopCosts& loop_costs(const Costs& costs, const Kernel& kernel) {
  if (kernel.instruction == Instruction::mma)
    return kernel.tokens <= most_decode_tokens ? costs.decode : costs.mma_batch;
  if (!kernel.input.is_fp8()) return costs.batch;
  if (kernel.input.encoding == Encoding::fp8) return costs.fp8_batch;
  return kernel.rounds_weights ? costs.fast_w4a8_batch : costs.w4a8_batch;
}

double weight_bytes(const PackedLayout& layout) {
  return static_cast<double>(layout.tile_count() * layout.tile_bytes);
}

/// The time of the kernel that rounds or gathers the activations, if there is one.
double row_pass_us(const CostModel& model, InputForm input, double tokens) {
  if (!always_needs_row_pass(model.layout.spec, input)) return 0;
  const double bytes = tokens * model.layout.padded_inputs() * (2 + tile_boxes(input));
  return row_pass_launch_us + bytes / model.gpu.bytes_per_us;
}

/// One call of one of our kernels.
class KernelEstimate {
 public:
  KernelEstimate(const CostModel& model, const KernelTactic& tactic, std::int64_t tokens)
      : layout_(model.layout),
        gpu_(model.gpu),
        costs_(model.costs),
        loop_(loop_costs(costs_, tactic.kernel)),
        tactic_(tactic),
        geometry_(plan_geometry(tactic, layout_, tokens)) {
    const int blocks = tactic.blocks_per_multiprocessor;
    rounds_ = static_cast<double>(ceil_div(geometry_.patches, tactic.clusters_at_once() * blocks));
    // Blocks that share multiprocessors also reach those which whole clusters leave over.
    const auto even_share =
        static_cast<double>(ceil_div(geometry_.patches * tactic.cluster_size(), gpu_.multiprocessors));
    patches_ = blocks == 1 ? rounds_ : std::max(even_share, 2 * rounds_ - 1);
    concurrent_ = std::min<double>(patches_, blocks);
    if (blocks == 2 && rounds_ > 1 && patches_ < 2 * rounds_ && !tactic.adds_partial_sums())
      patches_ += costs_.ragged_patches;
  }

  [[nodiscard]] double us() const {
    const TaperedSplit& tiles = schedule().channel_tiles;
    const double first_depth_us = depth_us(tiles.largest());
    const double last_depth_us = tiles.tapers() ? depth_us(tiles.rest().largest()) : first_depth_us;
    const double loop_us = round_up(schedule().input_tiles.largest(), tactic_.stage_depth()) *
                           ((patches_ - 1) * first_depth_us + last_depth_us) * crowding();
    const double overhead_us = starting_us() + rounds_ * ending_us();
    const double working_us = loop_us + power_us();
    // Where the next kernel can start beside this one, its loads keep DRAM busy meanwhile.
    const double dram_idle_us = overhead_us * (leaves_room() ? costs_.idle_beside : costs_.idle_alone);
    return soft_maximum({working_us + overhead_us, dram_us() + dram_idle_us}, costs_.dram_overlap);
  }

 private:
  [[nodiscard]] const Kernel& kernel() const { return tactic_.kernel; }
  [[nodiscard]] const Schedule& schedule() const { return geometry_.schedule; }
  [[nodiscard]] bool leaves_room() const { return concurrent_ < tactic_.blocks_per_multiprocessor; }

  [[nodiscard]] double crowding() const {
    if (tactic_.blocks_per_multiprocessor == 1) return 1;
    const double odd_clusters = tactic_.split == 3 ? costs_.odd_doubling_up : 1;
    if (!leaves_room()) return loop_.sharing * odd_clusters;
    const bool clusters_fit = geometry_.patches <= tactic_.clusters_at_once();
    return (clusters_fit ? costs_.doubling_up : costs_.forced_doubling_up) *
           (tactic_.split == 1 ? costs_.lone_doubling_up : odd_clusters);
  }

  /// With the padding that warps work through.
  [[nodiscard]] int multiplied_tiles(int tiles) const {
    if (!kernel().has_fixed_tile) return round_up(tiles, std::min(tactic_.warp_columns, 4));
    return kernel().tokens >= least_tapered_tokens ? round_up(tiles, tactic_.team_tiles())
                                                   : tactic_.tile_capacity();
  }

  /// Of one input tile, that a block reads from L2.
  [[nodiscard]] double activation_bytes() const {
    return static_cast<double>(schedule().block_tokens * tile_boxes(kernel().input) * box_row_bytes) /
           tactic_.cluster_patches();
  }

  /// What the busiest multiprocessor spends on one input tile of a patch with so many channel tiles.
  [[nodiscard]] double depth_us(int tiles) const {
    const double work = costs_.conversion.of(kernel(), layout_.spec.scheme);
    const bool scales_groups = kernel().input.is_fp8() && has_fp8_groups(layout_.spec.scheme.input_rounding);
    const double token_clocks = loop_.multiplying + (scales_groups ? costs_.group_scale_clocks : 0);
    const double token_latency = loop_.token_latency + (scales_groups ? costs_.group_scale_latency : 0);
    const double padded = multiplied_tiles(tiles);
    const double at_once = tactic_.stage_depth() * concurrent_;
    const double copied_bytes = kernel().has_tma ? 0 : tiles * layout_.tile_bytes + activation_bytes();
    const int warp_tiles = ceil_div(tiles, tactic_.warp_columns);
    return soft_maximum(
               {padded * loop_.converting * work, padded * kernel().tokens * token_clocks,
                (loop_.latency + warp_tiles * (loop_.tile_latency * work + kernel().tokens * token_latency)) /
                    at_once,
                costs_.dram_latency_clocks / (schedule().stages_in_flight * at_once),
                copied_bytes * costs_.copying_clocks, loop_.loading / concurrent_,
                costs_.load_latency_clocks / ((geometry_.shared.stages - 1) * at_once)},
               loop_.overlap) /
           clocks_per_us;
  }

  [[nodiscard]] double dram_us() const {
    const int bands = ceil_div(schedule().token_blocks * kernel().tokens, band_tokens);
    const double readings = bands + costs_.rereading * (1 - 1.0 / schedule().token_blocks);
    const double copy_bytes = schedule().channel_tiles.largest() * layout_.tile_bytes;
    return weight_bytes(layout_) * readings * (1 + costs_.copy_bytes / copy_bytes) * dram_crowding() /
           gpu_.bytes_per_us;
  }

  [[nodiscard]] double dram_crowding() const {
    if (!leaves_room()) return concurrent_ > 1 ? costs_.sharing_dram : 1;
    const double ring_tiles = geometry_.shared.stages * tactic_.stage_depth();
    const double ring_share = std::min(ring_tiles / schedule().input_tiles.largest(), 1.0);
    return costs_.beside_dram * (1 - costs_.prefilling * ring_share);
  }

  /// Under load the GPU lowers its clock. So padding costs time on every multiprocessor, and idle ones give
  /// some back.
  [[nodiscard]] double power_us() const {
    const double tokens = static_cast<double>(schedule().token_blocks) * kernel().tokens;
    const double activations = static_cast<double>(geometry_.patches) * tactic_.cluster_patches() *
                               layout_.input_tiles * activation_bytes();
    return (static_cast<double>(layout_.tile_count()) * tokens * loop_.power +
            activations * costs_.power_per_byte) /
           (gpu_.multiprocessors * clocks_per_us);
  }

  [[nodiscard]] double starting_us() const {
    return loop_.launch_us + loop_.filling_us * tactic_.stage_depth() +
           (leaves_room() ? 0 : loop_.no_room_us) + (schedule().releases_early ? 0 : costs_.refilling_us) +
           (tactic_.paired ? costs_.pairing_us : 0) +
           (tactic_.adds_partial_sums() ? (rounds_ - 1) * costs_.restart_us : 0);
  }

  /// From a patch's last product to its last store.
  [[nodiscard]] double ending_us() const {
    const double fragments = schedule().channel_tiles.largest() * kernel().octets();
    const double storing_us = costs_.storing_us * fragments / tactic_.split;
    if (!tactic_.adds_partial_sums()) return storing_us;
    const double peer_us = costs_.peer_us + costs_.crowded_peer_us * (concurrent_ - 1);
    return storing_us + costs_.adding_us * fragments * tactic_.stage_depth() +
           (tactic_.split > 1 ? costs_.cluster_us : 0) + (tactic_.split - 1) * peer_us;
  }

  const PackedLayout& layout_;
  const GpuProperties& gpu_;
  const Costs& costs_;
  const LoopCosts& loop_;
  const KernelTactic& tactic_;
  Geometry geometry_;
  // Of the busiest multiprocessor.
  double rounds_ = 0;
  double patches_ = 0;
  double concurrent_ = 0;
};

/// cuBLASLt's tiles are its own affair, but are seldom far from 128 by 128.
double cublas_product_us(const CostModel& model, const CublasCosts& costs, double tokens, double bytes) {
  constexpr double side = 128;
  const PackedLayout& layout = model.layout;
  const double token_blocks = std::ceil(tokens / side);
  const double patches = layout.padded_channels() / side * token_blocks / model.gpu.multiprocessors;
  const double rounds = std::ceil(patches);
  const double padding = std::lerp(tokens / side / token_blocks, 1, costs.padding);
  const double round_clocks = side / tile_channels * side * layout.input_tiles * costs.multiplying;
  const double multiplying_us =
      std::lerp(patches, rounds, costs.rounding) * padding * round_clocks / clocks_per_us;
  return costs.launch_us +
         soft_maximum({multiplying_us, costs.reading * bytes / model.gpu.bytes_per_us}, costs.overlap);
}

}  // namespace

double soft_maximum(std::initializer_list<double> limits, double power) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, power);
  return std::pow(sum, 1 / power);
}

double ConversionWork::of(const Kernel& kernel, const Scheme& scheme) const {
  if (scheme.is_dense()) return dense;
  if (kernel.input.is_fp8()) return for_fp8;
  if (scheme.weight_type == WeightType::fp8) return fp8;
  if (!has_integer_codes(scheme)) return scheme.weight_type == WeightType::nvfp4 ? nvfp4 : mxfp4;
  const double width = scheme.weight_bits() == 8 ? int8 : 1;
  if (kernel.records == fine_records) return fine * width;
  const bool takes_one_step = kernel.records == symmetric_records && kernel.activation_dtype == DType::bf16;
  if (takes_one_step) return width;
  return (kernel.instruction == Instruction::mma ? mma_two_steps : two_steps) * width;
}

double CostModel::kernel_us(const KernelTactic& tactic, std::int64_t tokens) const {
  const double chained_us = row_pass_us(*this, tactic.kernel.input, static_cast<double>(tokens)) +
                            KernelEstimate(*this, tactic, tokens).us();
  return chained_us * tactic.slowdown_in_models();
}

double CostModel::cublas_us(std::int64_t tokens) const {
  const LayerSpec& spec = layout.spec;
  const auto rows = static_cast<double>(tokens);
  const bool is_dense = spec.scheme.is_dense();
  const CublasCosts& fp8_costs =
      has_fp8_groups(spec.scheme.input_rounding) ? costs.cublas_blocks : costs.cublas_fp8;
  CublasCosts product_costs = is_dense ? costs.cublas_dense : fp8_costs;
  if (spec.scheme.dtype() == DType::f32)
    product_costs.multiplying *= spec.scheme.weight_type == WeightType::tf32 ? 2 : 15;
  // A gate takes a row pass, which reads both halves and writes one. Rows that it pads must be copied too.
  const double y_bytes = rows * static_cast<double>(spec.outputs) * byte_width(spec.activation_dtype);
  const double gate_us = spec.gate ? row_pass_launch_us + 1.5 * y_bytes / gpu.bytes_per_us : 0;
  return row_pass_us(*this, {is_dense ? Encoding::floats : Encoding::fp8}, rows) +
         cublas_product_us(*this, product_costs, rows, weight_bytes(layout)) + gate_us;
}

double CostModel::expanded_us(std::int64_t tokens, bool stores_y) const {
  const auto rows = static_cast<double>(tokens);
  const double dense_bytes = static_cast<double>(layout.tile_count()) * tile_channels * tile_inputs * 2;
  const double sum_bytes = stores_y ? 0 : rows * layout.padded_channels() * sizeof(float);
  return row_pass_us(*this, {}, rows) + costs.expanding_us +
         costs.expanding * (weight_bytes(layout) + dense_bytes) / gpu.bytes_per_us +
         2 * sum_bytes / gpu.bytes_per_us + cublas_product_us(*this, costs.cublas_dense, rows, dense_bytes);
}

}  // namespace garfish::detail::gpu
