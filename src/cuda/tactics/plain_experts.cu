#include "cuda/tactics/plain_experts.hpp"

#include "cuda/launch.hpp"
#include "cuda/ptx/warp.cuh"

namespace garfish::detail::gpu {
namespace {

constexpr int block_warps = 8;
constexpr BlockCut plain_cut{.most_rows = 8, .step = 1};

struct PlainParams {
  PackedLayout layout;
  const std::byte* packed;  ///< The first expert's.
  std::int64_t expert_stride;
  RouteTable table;
  ConstMatrix x;
  Finish finish;
  Matrix y;
};

/// By a warp, whose lanes divide the inputs.
__device__ __forceinline__ void multiply_pair(const PlainParams& params, const TokenBlock& block, int pair) {
  const PackedLayout& layout = params.layout;
  const std::byte* packed = params.packed + block.expert * params.expert_stride;
  const std::byte* even_row = packed + pair * layout.pair_stride;
  constexpr BlockCut cut = plain_cut;
  const int first_row = block.first_row + cut.first_row(block.rows, block.index);
  const int rows = block.first_row + cut.first_row(block.rows, block.index + 1) - first_row;
  float2 sums[plain_cut.most_rows] = {};
  for (int input = lane_index(); input < params.x.columns; input += warp_lanes) {
    const float even = load_float(even_row, params.x.dtype, input);
    const float odd = load_float(even_row + layout.parity_stride, params.x.dtype, input);
#pragma unroll
    for (int row = 0; row < plain_cut.most_rows; ++row) {
      const float value = row < rows ? load_float(params.x, first_row + row, input) : 0;
      sums[row] = {fmaf(even, value, sums[row].x), fmaf(odd, value, sums[row].y)};
    }
  }
  float2 own{};
#pragma unroll
  for (int row = 0; row < plain_cut.most_rows; ++row) {
    const float2 total{sum_in_warp(sums[row].x), sum_in_warp(sums[row].y)};
    if (lane_index() == row) own = total;
  }
  if (lane_index() >= rows) return;
  const ChannelEpilogue* epilogues = layout.epilogues(packed) + 2 * pair;
  params.finish.store_pair(params.y, first_row + lane_index(), pair, epilogues[0](own.x, 1),
                           epilogues[1](own.y, 1));
}

__global__ void __launch_bounds__(block_warps* warp_lanes)
    plain_kernel(const __grid_constant__ PlainParams params) {
  const std::int64_t pairs = ceil_div(params.layout.spec.outputs, 2);
  for (std::int64_t index = blockIdx.x * block_warps + warp_index();
       index < params.table.counts->blocks * pairs; index += gridDim.x * block_warps) {
    multiply_pair(params, params.table.blocks[index / pairs], static_cast<int>(index % pairs));
  }
}

class PlainExperts final : public ExpertsExecutor {
 public:
  PlainExperts(const GpuProperties& gpu, const ExpertsLayout& layout) : gpu_(gpu), layout_(layout) {
    load_kernel(reinterpret_cast<const void*>(&plain_kernel));
  }

  [[nodiscard]] std::string name() const override { return "without tensor cores"; }
  [[nodiscard]] double estimated_us(std::int64_t tokens) const override {
    const auto routes = static_cast<double>(tokens * layout_.spec.mixture.top_k);
    return routes * static_cast<double>(layout_.expert_stride) / gpu_.bytes_per_us;
  }
  [[nodiscard]] std::string summation_order() const override { return name(); }
  [[nodiscard]] ExpertsTraits traits() const override { return {}; }
  [[nodiscard]] BlockCut block_cut(std::int64_t /*tokens*/) const override { return plain_cut; }

  void run(const RoutedProduct& product) const override {
    const DeviceScope scope(gpu_.index);
    PlainParams params{.layout = layout_.of(product.projection),
                       .packed = product.packed + layout_.offset(0, product.projection),
                       .expert_stride = layout_.expert_stride,
                       .table = product.table,
                       .x = product.x.rows,
                       .finish = product.finish,
                       .y = product.y};
    launch_kernel(reinterpret_cast<const void*>(&plain_kernel),
                  {.grid = dim3(static_cast<unsigned>(4 * gpu_.multiprocessors)),
                   .threads = block_warps * warp_lanes,
                   .stream = product.stream},
                  params);
  }

 private:
  const GpuProperties& gpu_;
  ExpertsLayout layout_;
};

}  // namespace

std::unique_ptr<const ExpertsExecutor> make_plain_experts(const GpuProperties& gpu,
                                                          const ExpertsLayout& layout) {
  return std::make_unique<PlainExperts>(gpu, layout);
}

}  // namespace garfish::detail::gpu
