#include "cuda/tactics/kernel_executor.hpp"

#include <limits>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "cuda/launch.hpp"
#include "cuda/tactics/cost_model.hpp"

namespace garfish::detail::gpu {
namespace {

Activations activations_of(const StagedInput& input) {
  const ConstMatrix& x = input.x;
  const int element_bytes = bit_width(x.dtype) / 8;
  return {.data = static_cast<const std::byte*>(x.data),
          .stride_bytes = x.row_stride * element_bytes,
          .tokens = static_cast<int>(x.rows),
          .row_bytes = static_cast<int>(x.columns) * element_bytes,
          .group_scales = input.group_scales,
          .group_stride = round_up(x.rows, group_token_multiple)};
}

/// One copy leaves no gap between boxes, and cannot see a row end inside of one. Group scales come row by
/// row.
bool can_copy_whole_stages(const Kernel& kernel, const ProductParams& params) {
  return kernel.tokens <= most_whole_stage_tokens &&
         params.schedule.block_tokens * box_row_bytes == params.shared.box_bytes &&
         params.x.row_bytes % box_row_bytes == 0 && params.x.group_scales == nullptr;
}

Destination destination_of(const Call& call, const StagedInput& input) {
  const Matrix& y = call.y;
  Destination destination{.data = static_cast<std::uint16_t*>(y.data),
                          .stride = y.row_stride,
                          .channels = static_cast<int>(y.columns),
                          .alpha = call.alpha,
                          .factors = {input.token_scales, call.device_alpha},
                          .takes_pairs = is_aligned(y.data, 4) && y.row_stride % 2 == 0 && y.columns % 2 == 0,
                          .exchange = {}};
  if (call.exchange != nullptr) {
    destination.stride = call.exchange->slice_columns;
    destination.channels = round_up(destination.channels, tile_channels);
    destination.exchange = *call.exchange;
  }
  return destination;
}

}  // namespace

KernelExecutor::KernelExecutor(const GpuProperties& gpu, const PackedLayout& layout,
                               const KernelTactic& tactic, Target target)
    : gpu_(gpu),
      layout_(layout),
      tactic_(tactic),
      target_(target),
      input_stage_(gpu, layout, input_form(tactic.kernel, layout)) {
  if (target == Target::hopper) encode_.emplace();
}

std::string KernelExecutor::family_name() const {
  const LoadedKernel& kernel = tactic_.kernel;
  return concat(target_ == Target::portable ? "portable " : "", kernel.input == InputKind::fp8 ? "FP8 " : "",
                kernel.input == InputKind::pre_scaled ? "pre-scaling " : "",
                kernel.family == Family::decode ? "decode " : "batch ");
}

std::string KernelExecutor::name() const {
  const LoadedKernel& kernel = tactic_.kernel;
  return concat(family_name(), tactic_.tile_capacity() * tile_channels, "x", kernel.tokens, ", warps ",
                tactic_.warp_columns, "x", tactic_.stage_rows(), ", split ", tactic_.split,
                tactic_.blocks_per_multiprocessor == 2 ? ", half SM" : "", tactic_.paired ? ", paired" : "");
}

double KernelExecutor::estimated_us(std::int64_t tokens) const {
  return estimate_us(tactic_, layout_, gpu_, tokens);
}

std::size_t KernelExecutor::workspace_size(std::int64_t tokens) const {
  return input_stage_.workspace_size(tokens);
}

std::size_t KernelExecutor::workspace_used(const ConstMatrix& x, const ConstMatrix& /*y*/) const {
  return input_stage_.workspace_used(x);
}

/// The width of `wgmma` does not change how it adds, so batch kernels differ only in how they divide the
/// inputs.
std::string KernelExecutor::summation_order() const {
  if (tactic_.kernel.family == Family::batch)
    return concat(family_name(), tactic_.split, " ", tactic_.stage_rows());
  return tactic_.fixed_patches ? name() : "";
}

bool KernelExecutor::can_push(const Exchange& exchange) const {
  return exchange.slices > 1 || tactic_.kernel.tokens <= most_broadcast_tokens;
}

void KernelExecutor::run(const Call& call) const {
  const DeviceScope scope(gpu_.index);
  Geometry geometry = plan_geometry(tactic_, layout_, call.x.rows);
  if (call.exchange != nullptr && call.exchange->slices > 1) leave_room(geometry);
  require(geometry.patches * tactic_.cluster_size() <= std::numeric_limits<int>::max() / 2, "cannot run ",
          call.x.rows, " rows of this layer in one call");
  Call allowed = call;
  allowed.dependent_launch = call.dependent_launch && target_ == Target::hopper;

  const StagedInput input = input_stage_.prepare(allowed);
  ProductParams params{.weights = kernel_view(layout_, call.packed, call.settled),
                       .x = activations_of(input),
                       .y = destination_of(call, input),
                       .schedule = geometry.schedule,
                       .shared = geometry.shared};
  params.x.copies_whole_stages = can_copy_whole_stages(tactic_.kernel, params);
  TensorMaps maps{};
  if (encode_) maps.activations = encode_->activations(params);
  if (encode_ && !is_tiled(layout_.spec.scheme)) {
    const int tiles = geometry.schedule.channel_tiles.largest();
    maps.weights[0] = encode_->row_major_weights(layout_, call.packed, tiles);
    if (tiles * geometry.schedule.channel_blocks * tactic_.cluster_patches() > layout_.channel_tiles)
      maps.weights[1] = encode_->row_major_weights(layout_, call.packed, tiles - 1);
  }
  launch_kernel(tactic_.kernel.function,
                {.grid = dim3(static_cast<unsigned>(geometry.schedule.clusters * tactic_.cluster_size())),
                 .threads = tactic_.kernel.threads,
                 .shared_bytes = geometry.shared_bytes,
                 .cluster_size = tactic_.cluster_size(),
                 // Even in a plain call, our own input stage is safe to overlap.
                 .dependent = target_ == Target::hopper && (call.dependent_launch || input.is_copy),
                 .stream = call.stream},
                params, maps);
}

}  // namespace garfish::detail::gpu
