#include "cuda/tactics/expanding_executor.hpp"

#include <algorithm>

#include "core/elements.hpp"
#include "core/sizes.hpp"
#include "cuda/cublas/library.hpp"
#include "cuda/launch.hpp"
#include "cuda/tactics/cost_model.hpp"
#include "cuda/tactics/geometry.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr std::size_t cublas_workspace_size = std::size_t{4} << 20;
constexpr std::int64_t most_dense_bytes = std::int64_t{32} << 20;
constexpr std::int64_t most_chunk_tiles = 256;
constexpr int finish_threads = 256;
constexpr int finish_thread_tokens = 8;

/// A thread has one channel of every `gridDim.y`-th token.
__global__ void __launch_bounds__(finish_threads)
    finish_kernel(const float* sums, std::int64_t stride, const ChannelEpilogue* epilogues, float alpha,
                  TokenFactors factors, Matrix y) {
  const std::int64_t channel = std::int64_t{blockIdx.x} * finish_threads + threadIdx.x;
  if (channel >= y.columns) return;
  const ChannelEpilogue epilogue = epilogues[channel];
#pragma unroll 4
  for (std::int64_t token = blockIdx.y; token < y.rows; token += gridDim.y) {
    store_float(y, token, channel, epilogue(__ldg(sums + token * stride + channel) * factors(token), alpha));
  }
}

/// Chunks of nearly equal size, so that the algorithms chosen for the first suit the last.
int count_chunk_tiles(const PackedLayout& layout) {
  const std::int64_t tile_row_bytes = std::int64_t{layout.padded_inputs()} * tile_channels * 2;
  const std::int64_t most = std::clamp<std::int64_t>(most_dense_bytes / tile_row_bytes, 1, most_chunk_tiles);
  return ceil_div(layout.channel_tiles, ceil_div(layout.channel_tiles, most));
}

}  // namespace

ExpandingExecutor::ExpandingExecutor(const GpuProperties& gpu, const PackedLayout& layout,
                                     const Kernel& expand)
    : gpu_(gpu),
      handle_(cublas_handle(gpu)),
      layout_(layout),
      expand_(expand.function),
      input_stage_(gpu, layout),
      chunk_tiles_(count_chunk_tiles(layout)),
      // An odd multiple of 8 is the least aligned stride that the input stage lets through.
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

std::size_t ExpandingExecutor::workspace_size(std::int64_t tokens) const {
  const std::size_t sum_bytes = sizeof(float) * std::min(tokens, chunk_tokens) * chunk_tiles_ * tile_channels;
  return input_stage_.workspace_size(tokens) + cublas_workspace_size + dense_bytes() + sum_bytes;
}

void ExpandingExecutor::run(const Call& call) const {
  const DeviceScope scope(gpu_.index);
  Call plain = call;
  plain.dependent_launch = false;
  const StagedInput input = input_stage_.prepare(plain);
  const ConstMatrix& x = input.x;
  std::byte* cublas_workspace = call.workspace + input_stage_.workspace_size(x.rows);
  auto* dense = reinterpret_cast<std::uint16_t*>(cublas_workspace + cublas_workspace_size);
  auto* sums = reinterpret_cast<float*>(cublas_workspace + cublas_workspace_size + dense_bytes());

  for (int tile = 0; tile < layout_.channel_tiles; tile += chunk_tiles_) {
    const int tiles = std::min(chunk_tiles_, layout_.channel_tiles - tile);
    ExpandParams params{kernel_view(layout_, call.packed, call.settled), dense, tile, layout_.input_tiles};
    const dim3 expand_grid(ceil_div(layout_.input_tiles, expand_warps), tiles);
    launch_kernel(expand_, {.grid = expand_grid, .threads = expand_warps * warp_lanes, .stream = call.stream},
                  params);

    const int channel = tile * tile_channels;
    for (std::int64_t token = 0; token < x.rows; token += chunk_tokens) {
      const std::int64_t tokens = std::min(chunk_tokens, x.rows - token);
      const DenseShape product = shape(tokens, tiles * tile_channels, x.row_stride);
      CublasProduct chunk(handle_, product);
      chunk.enqueue(choices_.best_for(chunk),
                    {.x = static_cast<const std::uint16_t*>(x.data) + token * x.row_stride,
                     .weights = dense,
                     .y = sums,
                     .workspace = cublas_workspace},
                    call.stream);

      Matrix y = call.y;
      y.data = static_cast<std::uint16_t*>(y.data) + token * y.row_stride + channel;
      y.rows = tokens;
      y.columns = std::min(product.outputs, y.columns - channel);
      const dim3 grid(ceil_div(y.columns, finish_threads), ceil_div(tokens, finish_thread_tokens));
      finish_kernel<<<grid, finish_threads, 0, call.stream>>>(
          sums, product.y_stride, params.weights.epilogues + channel, call.alpha,
          {input.token_scales != nullptr ? input.token_scales + token : nullptr, call.device_alpha}, y);
      check(cudaGetLastError(), "launch a kernel");
    }
  }
}

}  // namespace garfish::detail::gpu
