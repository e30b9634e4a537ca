#include "cuda/tactics/kernel_executor.hpp"

#include <limits>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "cuda/launch.hpp"
#include "cuda/tactics/cost_model.hpp"
#include "cuda/tactics/kernel_operands.hpp"

namespace garfish::detail::gpu {
namespace {

/// A single copy packs its boxes with no gaps, and cannot fill in zeros where a row ends inside a box. Group
/// scales need a copy for each input tile in any case.
bool can_copy_whole_stages(const Kernel& kernel, const ProductParams& params) {
  return kernel.tokens <= most_whole_stage_tokens &&
         params.schedule.block_tokens * box_row_bytes == params.shared.box_bytes &&
         params.x.row_bytes % box_row_bytes == 0 && params.x.group_scales == nullptr;
}

Destination destination_of(const Product& product) {
  Destination destination = gpu::destination_of(
      product.y, product.finish, {product.x.token_scales, product.device_alpha}, product.alpha);
  if (product.exchange != nullptr) {
    destination.stride = product.exchange->slice_columns;
    destination.columns = round_up(destination.columns, tile_channels);
    destination.exchange = *product.exchange;
  }
  return destination;
}

/// The shared memory to launch with. When a kernel that filled the multiprocessors ends, the first ones to be
/// freed would each take two blocks that need half of one, and the others would stay idle. So every other
/// such launch asks for just over half: two of its blocks then never share a multiprocessor, but one still
/// fits beside a block of the launch before or after it. A row pass may then have to wait for one of them. No
/// result changes.
int launch_shared_bytes(const GpuProperties& gpu, const KernelTactic& tactic, const Geometry& geometry,
                        bool dependent) {
  thread_local bool over_half = false;
  over_half = !over_half && dependent && tactic.blocks_per_multiprocessor == 2 &&
              geometry.patches <= tactic.clusters_at_once();
  return over_half ? over_half_shared_bytes(gpu) : geometry.shared_bytes;
}

}  // namespace

KernelExecutor::KernelExecutor(const GpuProperties& gpu, const PackedLayout& layout,
                               const KernelTactic& tactic)
    : gpu_(gpu), layout_(layout), tactic_(tactic) {
  if (tactic.kernel.has_tma) encode_.emplace();
}

double KernelExecutor::estimated_us(std::int64_t tokens) const {
  return CostModel{layout_, gpu_}.kernel_us(tactic_, tokens);
}

ProductTraits KernelExecutor::traits() const {
  return {.input = tactic_.kernel.input, .overlaps = tactic_.kernel.has_tma};
}

/// The width of `wgmma` does not change how it adds, so kernels with a fixed tile differ only in how they
/// divide the inputs.
std::string KernelExecutor::summation_order() const {
  if (tactic_.kernel.has_fixed_tile)
    return concat(tactic_.family(), tactic_.split, " ", tactic_.stage_depth());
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
                 .shared_bytes = launch_shared_bytes(gpu_, tactic_, geometry, product.dependent),
                 .cluster = dim3(static_cast<unsigned>(tactic_.cluster_size())),
                 .dependent = product.dependent,
                 .stream = product.stream},
                params, maps);
}

}  // namespace garfish::detail::gpu
