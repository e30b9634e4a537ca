#include "cuda/tactics/expanding_executor.hpp"

#include <algorithm>

#include "core/elements.hpp"
#include "core/sizes.hpp"
#include "cuda/cublas/library.hpp"
#include "cuda/launch.hpp"
#include "cuda/tactics/cost_model.hpp"
#include "cuda/tactics/kernel_operands.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr std::size_t cublas_workspace_size = std::size_t{4} << 20;
constexpr std::int64_t most_dense_bytes = std::int64_t{32} << 20;
constexpr std::int64_t most_chunk_tiles = 256;
constexpr int finish_threads = 256;
constexpr int finish_thread_tokens = 4;

/// The f32 sums of some tokens and channels, as cuBLASLt leaves them.
struct Chunk {
  const float2* sums;
  int pairs;  ///< Of channels, in each row.
  int stride;
  int first_pair;
  std::int64_t first_token;
  std::int64_t tokens;
};

/// A thread has two neighbouring channels of every `gridDim.y`-th token.
__global__ void __launch_bounds__(finish_threads)
    finish_kernel(Chunk chunk, const ChannelEpilogue* epilogues, float alpha, TokenFactors factors,
                  const __grid_constant__ Finish finish, const __grid_constant__ Matrix y) {
  const auto index = static_cast<int>(blockIdx.x * finish_threads + threadIdx.x);
  if (index >= chunk.pairs) return;
  const int pair = chunk.first_pair + index;
  const ChannelEpilogue even = epilogues[2 * pair];
  const ChannelEpilogue odd = epilogues[2 * pair + 1];
#pragma unroll 2
  for (std::int64_t row = blockIdx.y; row < chunk.tokens; row += gridDim.y) {
    const std::int64_t token = chunk.first_token + row;
    const float2 sums = __ldg(chunk.sums + row * chunk.stride + index);
    const float factor = factors(token);
    finish.store_pair(y, token, pair, even(sums.x * factor, alpha), odd(sums.y * factor, alpha));
  }
}

/// Chunks of nearly equal size, so that the algorithms chosen for the first suit the last.
int count_chunk_tiles(const PackedLayout& layout) {
  const std::int64_t tile_row_bytes = std::int64_t{layout.padded_inputs()} * tile_channels * 2;
  const std::int64_t most = std::clamp<std::int64_t>(most_dense_bytes / tile_row_bytes, 1, most_chunk_tiles);
  return ceil_div(layout.channel_tiles, ceil_div(layout.channel_tiles, most));
}

}  // namespace

ExpandingExecutor::ExpandingExecutor(const GpuProperties& gpu, const PackedLayout& layout)
    : gpu_(gpu),
      handle_(cublas_handle(gpu)),
      layout_(layout),
      expand_(load_expand_kernel(layout.spec)),
      chunk_tiles_(count_chunk_tiles(layout)),
      // An odd multiple of 8 is the least aligned stride that the pipeline lets through.
      choices_(CublasChoices::of(
          handle_, shape(1, chunk_tiles_ * tile_channels, round_up(layout.positions(), 16) + 8))) {
  load_kernel(reinterpret_cast<const void*>(&finish_kernel));
}

DenseShape ExpandingExecutor::shape(std::int64_t tokens, std::int64_t channels, std::int64_t x_stride) const {
  return {.input_dtype = layout_.spec.activation_dtype,
          .output_dtype = DType::f32,
          .tokens = tokens,
          .outputs = channels,
          .inputs = layout_.positions(),
          .x_stride = x_stride,
          .weights_stride = layout_.padded_inputs(),
          .y_stride = chunk_tiles_ * tile_channels,
          .workspace_size = cublas_workspace_size};
}

std::size_t ExpandingExecutor::dense_bytes() const {
  return std::size_t{2} * chunk_tiles_ * tile_channels * layout_.padded_inputs();
}

double ExpandingExecutor::estimated_us(std::int64_t tokens) const {
  return estimate_expanded_us(layout_, gpu_, tokens);
}

std::size_t ExpandingExecutor::scratch_size(std::int64_t tokens) const {
  const std::size_t sum_bytes = sizeof(float) * std::min(tokens, chunk_tokens) * chunk_tiles_ * tile_channels;
  return cublas_workspace_size + dense_bytes() + sum_bytes;
}

void ExpandingExecutor::run(const Product& product) const {
  const DeviceScope scope(gpu_.index);
  const ConstMatrix& x = product.x.rows;
  auto* dense = reinterpret_cast<std::uint16_t*>(product.scratch + cublas_workspace_size);
  auto* sums = reinterpret_cast<float2*>(product.scratch + cublas_workspace_size + dense_bytes());

  for (int tile = 0; tile < layout_.channel_tiles; tile += chunk_tiles_) {
    const int tiles = std::min(chunk_tiles_, layout_.channel_tiles - tile);
    ExpandParams params{kernel_view(layout_, product.packed, product.settled), dense, tile,
                        layout_.input_tiles};
    const dim3 expand_grid(ceil_div(layout_.input_tiles, expand_warps), tiles);
    launch_kernel(expand_,
                  {.grid = expand_grid, .threads = expand_warps * warp_lanes, .stream = product.stream},
                  params);

    for (std::int64_t token = 0; token < x.rows; token += chunk_tokens) {
      const std::int64_t tokens = std::min(chunk_tokens, x.rows - token);
      CublasProduct matmul(handle_, shape(tokens, tiles * tile_channels, x.row_stride));
      matmul.enqueue(
          choices_.best_for(matmul),
          {.x = x.row_range(token, tokens).data, .weights = dense, .y = sums, .workspace = product.scratch},
          product.stream);

      constexpr int tile_pairs = tile_channels / 2;
      const Chunk chunk{sums,  tiles * tile_pairs, chunk_tiles_ * tile_pairs, tile * tile_pairs, token,
                        tokens};
      const dim3 grid(ceil_div(chunk.pairs, finish_threads), ceil_div(tokens, finish_thread_tokens));
      finish_kernel<<<grid, finish_threads, 0, product.stream>>>(
          chunk, params.weights.epilogues, product.alpha, {product.x.token_scales, product.device_alpha},
          product.finish, product.y);
      check(cudaGetLastError(), "launch a kernel");
    }
  }
}

}  // namespace garfish::detail::gpu
