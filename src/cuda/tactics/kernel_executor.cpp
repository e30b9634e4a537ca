#include "cuda/tactics/kernel_executor.hpp"

#include <limits>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "cuda/launch.hpp"
#include "cuda/tactics/cost_model.hpp"

namespace garfish::detail::gpu {
namespace {

Activations activations_of(const ProductInput& input) {
  const ConstMatrix& x = input.rows;
  const int element_bytes = bit_width(x.dtype) / 8;
  return {.data = static_cast<const std::byte*>(x.data),
          .stride_bytes = x.row_stride * element_bytes,
          .tokens = static_cast<int>(x.rows),
          .row_bytes = static_cast<int>(x.columns) * element_bytes,
          .group_scales = input.group_scales,
          .group_stride = round_up(x.rows, group_token_multiple)};
}

/// One copy leaves no gap between boxes, and cannot see a row end inside of one. Group scales come an input
/// tile at a time.
bool can_copy_whole_stages(const Kernel& kernel, const ProductParams& params) {
  return kernel.tokens <= most_whole_stage_tokens &&
         params.schedule.block_tokens * box_row_bytes == params.shared.box_bytes &&
         params.x.row_bytes % box_row_bytes == 0 && params.x.group_scales == nullptr;
}

bool has_aligned_pairs(const ConstMatrix& matrix) {
  return is_aligned(matrix.data, 4) && matrix.row_stride % 2 == 0;
}

StorePath store_path_of(const Matrix& y, const Finish& finish) {
  if (y.dtype == DType::f32) return StorePath::any;
  if (finish.halves == Halves::gated && finish.has_sigmoid() && finish.residual.data == nullptr)
    return StorePath::sigmoid_gate;
  const bool takes_pairs = finish.halves == Halves::none && !finish.activates() && y.columns % 2 == 0 &&
                           has_aligned_pairs(y) && has_aligned_pairs(finish.residual);
  return takes_pairs ? StorePath::pairs : StorePath::any;
}

Destination destination_of(const Product& product) {
  const Matrix& y = product.y;
  Destination destination{.data = y.data,
                          .stride = y.row_stride,
                          .columns = static_cast<int>(y.columns),
                          .alpha = product.alpha,
                          .factors = {product.x.token_scales, product.device_alpha},
                          .is_f32 = y.dtype == DType::f32,
                          .path = store_path_of(y, product.finish),
                          .finish = product.finish,
                          .exchange = {}};
  if (product.exchange != nullptr) {
    destination.stride = product.exchange->slice_columns;
    destination.columns = round_up(destination.columns, tile_channels);
    destination.exchange = *product.exchange;
  }
  return destination;
}

}  // namespace

KernelExecutor::KernelExecutor(const GpuProperties& gpu, const PackedLayout& layout,
                               const KernelTactic& tactic, Target target)
    : gpu_(gpu), layout_(layout), tactic_(tactic), target_(target) {
  if (target == Target::hopper) encode_.emplace();
}

std::string KernelExecutor::family_name() const {
  const LoadedKernel& kernel = tactic_.kernel;
  return concat(target_ == Target::portable ? "portable " : "", kernel.input.is_fp8() ? "FP8 " : "",
                kernel.input.applies_pre_scale ? "pre-scaling " : "",
                kernel.instruction == Instruction::mma ? "decode " : "batch ");
}

std::string KernelExecutor::name() const {
  const LoadedKernel& kernel = tactic_.kernel;
  return concat(family_name(), tactic_.tile_capacity() * tile_channels, "x", kernel.tokens, ", warps ",
                tactic_.warp_columns, "x", tactic_.stage_depth(), ", split ", tactic_.split,
                tactic_.blocks_per_multiprocessor == 2 ? ", half SM" : "", tactic_.paired ? ", paired" : "");
}

double KernelExecutor::estimated_us(std::int64_t tokens) const {
  return estimate_us(tactic_, layout_, gpu_, tokens);
}

ProductTraits KernelExecutor::traits() const {
  return {.input = tactic_.kernel.input, .overlaps = target_ == Target::hopper};
}

/// The width of `wgmma` does not change how it adds, so kernels with a fixed tile differ only in how they
/// divide the inputs.
std::string KernelExecutor::summation_order() const {
  if (tactic_.kernel.has_fixed_tile) return concat(family_name(), tactic_.split, " ", tactic_.stage_depth());
  return tactic_.fixed_patches ? name() : "";
}

bool KernelExecutor::can_push(const Exchange& exchange) const {
  return exchange.slices > 1 || tactic_.kernel.tokens <= most_broadcast_tokens;
}

void KernelExecutor::run(const Product& product) const {
  const std::int64_t tokens = product.y.rows;
  const DeviceScope scope(gpu_.index);
  Geometry geometry = plan_geometry(tactic_, layout_, tokens);
  if (product.exchange != nullptr && product.exchange->slices > 1) leave_room(geometry);
  require(geometry.patches * tactic_.cluster_size() <= std::numeric_limits<int>::max() / 2, "cannot run ",
          tokens, " rows of this layer in one call");

  ProductParams params{.weights = kernel_view(layout_, product.packed, product.settled),
                       .x = activations_of(product.x),
                       .y = destination_of(product),
                       .schedule = geometry.schedule,
                       .shared = geometry.shared};
  params.x.copies_whole_stages = can_copy_whole_stages(tactic_.kernel, params);
  TensorMaps maps{};
  if (encode_) maps.activations = encode_->activations(params);
  if (encode_ && !is_tiled(layout_.spec.scheme)) {
    const int tiles = geometry.schedule.channel_tiles.largest();
    maps.weights[0] = encode_->row_major_weights(layout_, product.packed, tiles);
    if (tiles * geometry.schedule.channel_blocks * tactic_.cluster_patches() > layout_.channel_tiles)
      maps.weights[1] = encode_->row_major_weights(layout_, product.packed, tiles - 1);
  }
  launch_kernel(tactic_.kernel.function,
                {.grid = dim3(static_cast<unsigned>(geometry.schedule.clusters * tactic_.cluster_size())),
                 .threads = tactic_.kernel.threads(),
                 .shared_bytes = geometry.shared_bytes,
                 .cluster = dim3(static_cast<unsigned>(tactic_.cluster_size())),
                 .dependent = product.dependent,
                 .stream = product.stream},
                params, maps);
}

}  // namespace garfish::detail::gpu
