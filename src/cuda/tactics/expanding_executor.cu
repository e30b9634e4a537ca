#include "cuda/tactics/expanding_executor.hpp"

#include <algorithm>

#include "backend/aligned_rows.hpp"
#include "core/elements.hpp"
#include "core/sizes.hpp"
#include "cuda/cublas/library.hpp"
#include "cuda/launch.hpp"
#include "cuda/tactics/cost_model.hpp"
#include "cuda/tactics/kernel_operands.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr std::size_t cublas_workspace_size = std::size_t{4} << 20;
constexpr std::int64_t most_dense_bytes = std::int64_t{128} << 20;
constexpr std::int64_t most_band_tiles = 384;
constexpr int finish_threads = 256;
constexpr int finish_thread_tokens = 4;

/// The f32 sums of some tokens and channels, as cuBLASLt leaves them.
struct SlabSums {
  const float2* sums;
  int pairs;  ///< Channel pairs in each row.
  int first_pair;
  std::int64_t first_token;
  std::int64_t tokens;
};

/// A thread has two neighbouring channels of every `gridDim.y`-th token.
__global__ void __launch_bounds__(finish_threads)
    finish_kernel(SlabSums slab, const ChannelEpilogue* epilogues, float alpha, TokenFactors factors,
                  const __grid_constant__ Finish finish, const __grid_constant__ Matrix y) {
  const auto index = static_cast<int>(blockIdx.x * finish_threads + threadIdx.x);
  if (index >= slab.pairs) return;
  const int pair = slab.first_pair + index;
  const ChannelEpilogue even = epilogues[2 * pair];
  const ChannelEpilogue odd = epilogues[2 * pair + 1];
#pragma unroll 2
  for (std::int64_t row = blockIdx.y; row < slab.tokens; row += gridDim.y) {
    const std::int64_t token = slab.first_token + row;
    const float2 sums = __ldg(slab.sums + row * slab.pairs + index);
    const float factor = factors(token);
    finish.store_pair(y, token, pair, even(sums.x * factor, alpha), odd(sums.y * factor, alpha));
  }
}

std::uint16_t* dense_weights(const Product& product) {
  return reinterpret_cast<std::uint16_t*>(product.scratch + cublas_workspace_size);
}

/// Bands of nearly equal size, so that the algorithms chosen for the first suit the last.
int count_band_tiles(const PackedLayout& layout) {
  const std::int64_t tile_row_bytes = std::int64_t{layout.padded_inputs()} * tile_channels * 2;
  const std::int64_t most = std::clamp<std::int64_t>(most_dense_bytes / tile_row_bytes, 1, most_band_tiles);
  return ceil_div(layout.channel_tiles, ceil_div(layout.channel_tiles, most));
}

/// Whether the epilogue only multiplies each channel by a power of two, which the dequantized weights can
/// then absorb exactly. In f16 they could underflow.
bool has_plain_channels(const LayerSpec& spec) {
  return spec.activation_dtype == DType::bf16 && is_tiled(spec.scheme) &&
         spec.scheme.input_rounding == InputRounding::none && !spec.has_channel_scale && !spec.has_bias &&
         !spec.gate && spec.outputs % tile_channels == 0;
}

}  // namespace

ExpandingExecutor::ExpandingExecutor(const GpuProperties& gpu, const PackedLayout& layout)
    : gpu_(gpu),
      handle_(cublas_handle(gpu)),
      layout_(layout),
      expand_(load_expand_kernel(layout.spec)),
      band_tiles_(count_band_tiles(layout)),
      f32_choices_(choices_for(DType::f32)),
      y_choices_(has_plain_channels(layout.spec) ? &choices_for(layout.spec.activation_dtype) : nullptr) {
  load_kernel(reinterpret_cast<const void*>(&finish_kernel));
}

const CublasChoices& ExpandingExecutor::choices_for(DType output_dtype) const {
  // An odd multiple of 8 is the least aligned stride that the pipeline lets through.
  const std::int64_t channels = std::int64_t{band_tiles_} * tile_channels;
  return CublasChoices::of(
      handle_, shape({nullptr, output_dtype, {1, channels}}, round_up(layout_.positions(), 16) + 8));
}

DenseShape ExpandingExecutor::shape(const Matrix& outputs, std::int64_t x_stride) const {
  return {.input_dtype = layout_.spec.activation_dtype,
          .output_dtype = outputs.dtype,
          .tokens = outputs.rows,
          .outputs = outputs.columns,
          .inputs = layout_.positions(),
          .x_stride = x_stride,
          .weights_stride = layout_.padded_inputs(),
          .y_stride = outputs.rows > 1 ? outputs.row_stride : outputs.columns,
          .workspace_size = cublas_workspace_size};
}

std::size_t ExpandingExecutor::dense_bytes() const {
  return std::size_t{2} * band_tiles_ * tile_channels * layout_.padded_inputs();
}

double ExpandingExecutor::estimated_us(std::int64_t tokens) const {
  return CostModel{layout_, gpu_}.expanded_us(tokens, y_choices_ != nullptr);
}

std::size_t ExpandingExecutor::scratch_size(std::int64_t tokens) const {
  const std::size_t sum_bytes = sizeof(float) * std::min(tokens, slab_tokens) * band_tiles_ * tile_channels;
  return cublas_workspace_size + dense_bytes() + sum_bytes;
}

void ExpandingExecutor::run(const Product& product) const {
  const DeviceScope scope(gpu_.index);
  const Matrix& y = product.y;
  const bool stores_to_y = y_choices_ != nullptr && product.finish.changes_nothing() &&
                           product.device_alpha == nullptr && y.dtype == layout_.spec.activation_dtype &&
                           has_aligned_rows(y);
  for (int tile = 0; tile < layout_.channel_tiles; tile += band_tiles_) {
    const IndexRange tiles{tile, std::min(band_tiles_, layout_.channel_tiles - tile)};
    ExpandParams params{kernel_view(layout_, product.packed, product.settled), dense_weights(product), tile,
                        layout_.input_tiles, stores_to_y};
    const dim3 grid(ceil_div(layout_.input_tiles, expand_warps), tiles.count);
    launch_kernel(expand_, {.grid = grid, .threads = expand_warps * warp_lanes, .stream = product.stream},
                  params);
    if (stores_to_y) {
      multiply(product, product.x.rows,
               y.column_range(std::int64_t{tile} * tile_channels, std::int64_t{tiles.count} * tile_channels),
               product.alpha);
    } else {
      multiply_and_finish(product, tiles);
    }
  }
}

void ExpandingExecutor::multiply(const Product& product, const ConstMatrix& x, const Matrix& outputs,
                                 float alpha) const {
  CublasProduct matmul(handle_, shape(outputs, x.row_stride));
  matmul.enqueue((outputs.dtype == DType::f32 ? f32_choices_ : *y_choices_).best_for(matmul),
                 {.x = x.data,
                  .weights = dense_weights(product),
                  .y = outputs.data,
                  .workspace = product.scratch,
                  .alpha = alpha},
                 product.stream);
}

void ExpandingExecutor::multiply_and_finish(const Product& product, IndexRange tiles) const {
  constexpr int tile_pairs = tile_channels / 2;
  const ConstMatrix& x = product.x.rows;
  auto* sums = reinterpret_cast<float2*>(product.scratch + cublas_workspace_size + dense_bytes());
  for (std::int64_t token = 0; token < x.rows; token += slab_tokens) {
    const SlabSums slab{sums, tiles.count * tile_pairs, tiles.begin * tile_pairs, token,
                        std::min(slab_tokens, x.rows - token)};
    multiply(product, x.row_range(token, slab.tokens),
             {sums, DType::f32, {slab.tokens, std::int64_t{2} * slab.pairs}}, 1);
    const dim3 grid(ceil_div(slab.pairs, finish_threads), ceil_div(slab.tokens, finish_thread_tokens));
    finish_kernel<<<grid, finish_threads, 0, product.stream>>>(
        slab, layout_.epilogues(product.packed), product.alpha,
        {product.x.token_scales, product.device_alpha}, product.finish, product.y);
    check(cudaGetLastError(), "launch a kernel");
  }
}

}  // namespace garfish::detail::gpu
