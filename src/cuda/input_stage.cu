#include "cuda/input_stage.hpp"

#include <algorithm>

#include "core/elements.hpp"
#include "core/sizes.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace garfish::detail::gpu {
namespace {

constexpr int block_threads = 256;
constexpr int aligned_inputs = 8;
constexpr std::int64_t most_block_rows = 1024;

/// A thread has one input of every `gridDim.y`-th token.
__global__ void __launch_bounds__(block_threads)
    input_kernel(ConstMatrix x, const float* pre_scale, std::uint16_t* staged, std::int64_t stride) {
  release_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t input = std::int64_t{blockIdx.x} * block_threads + threadIdx.x;
  if (input >= x.columns) return;
  const float factor = pre_scale != nullptr ? pre_scale[input] : 1.0F;
#pragma unroll 4
  for (std::int64_t token = blockIdx.y; token < x.rows; token += gridDim.y) {
    store_float(staged, x.dtype, token * stride + input, load_float(x, token, input) * factor);
  }
}

bool has_aligned_rows(const ConstMatrix& x) {
  constexpr std::int64_t longest_tma_stride = std::int64_t{1} << 39;
  const bool stride_fits =
      x.row_stride % aligned_inputs == 0 && x.row_stride >= x.columns && x.row_stride < longest_tma_stride;
  return is_aligned(x.data, 16) && x.column_stride == 1 && (x.rows == 1 || stride_fits);
}

}  // namespace

InputStage::InputStage(const PackedLayout& layout) : layout_(layout) {
  load_kernel(reinterpret_cast<const void*>(&input_kernel));
}

std::size_t InputStage::workspace_size(std::int64_t tokens) const {
  const std::int64_t bytes = tokens * round_up(layout_.spec.inputs, aligned_inputs) * 2;
  return round_up(static_cast<std::size_t>(bytes), workspace_alignment);
}

bool InputStage::copies(const ConstMatrix& x) const {
  return layout_.spec.has_pre_scale || !has_aligned_rows(x);
}

Activations InputStage::prepare(const Call& call) const {
  ConstMatrix x = call.x;
  const float* pre_scale = layout_.pre_scale(call.packed);
  Activations result{.data = static_cast<const std::uint16_t*>(x.data),
                     .stride = round_up(x.columns, aligned_inputs),
                     .tokens = static_cast<int>(x.rows),
                     .inputs = static_cast<int>(x.columns)};
  if (!copies(x)) {
    if (x.rows > 1) result.stride = x.row_stride;
    return result;
  }

  auto* staged = reinterpret_cast<std::uint16_t*>(call.workspace);
  const dim3 grid(static_cast<unsigned>(ceil_div(x.columns, block_threads)),
                  static_cast<unsigned>(std::min(ceil_div(x.rows, 4), most_block_rows)));
  launch_kernel(
      reinterpret_cast<const void*>(&input_kernel),
      {.grid = grid, .threads = block_threads, .dependent = call.dependent_launch, .stream = call.stream}, x,
      pre_scale, staged, result.stride);
  result.data = staged;
  return result;
}

}  // namespace garfish::detail::gpu
