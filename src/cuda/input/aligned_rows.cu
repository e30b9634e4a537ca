#include "cuda/input/aligned_rows.hpp"

#include <algorithm>
#include <limits>

#include "backend/executor.hpp"
#include "core/elements.hpp"
#include "core/sizes.hpp"
#include "cuda/launch.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr int block_threads = 256;
constexpr int row_alignment = 16;
constexpr std::int64_t most_block_rows = 1024;

/// A thread has one column of every `gridDim.y`-th row.
__global__ void __launch_bounds__(block_threads)
    copy_kernel(ConstMatrix from, const float* factors, Matrix to) {
  const std::int64_t column = std::int64_t{blockIdx.x} * block_threads + threadIdx.x;
  if (column >= from.columns) return;
  const float factor = factors != nullptr ? factors[column] : 1.0F;
#pragma unroll 4
  for (std::int64_t row = blockIdx.y; row < from.rows; row += gridDim.y) {
    store_float(to.data, from.dtype, row * to.row_stride + column, load_float(from, row, column) * factor);
  }
}

}  // namespace

bool has_aligned_rows(const ConstMatrix& matrix) {
  const std::int64_t stride = matrix.row_stride;
  const bool stride_fits = stride >= matrix.columns && stride <= std::numeric_limits<int>::max() &&
                           stride == aligned_stride(matrix.dtype, stride);
  return is_aligned(matrix.data, row_alignment) && matrix.column_stride == 1 &&
         (matrix.rows == 1 || stride_fits);
}

std::int64_t aligned_stride(DType dtype, std::int64_t columns) {
  return round_up(columns, row_alignment * 8 / bit_width(dtype));
}

std::size_t aligned_copy_size(DType dtype, std::int64_t rows, std::int64_t columns) {
  const std::int64_t bytes = rows * aligned_stride(dtype, columns) * bit_width(dtype) / 8;
  return round_up(static_cast<std::size_t>(bytes), workspace_alignment);
}

Matrix aligned_copy_at(std::byte* address, const ConstMatrix& matrix) {
  return Matrix(address, matrix.dtype, {matrix.rows, matrix.columns}, matrix.device)
      .with_row_stride(aligned_stride(matrix.dtype, matrix.columns));
}

void load_row_copy() {
  load_kernel(reinterpret_cast<const void*>(&copy_kernel));
}

void copy_rows(ConstMatrix from, const float* factors, Matrix to, Stream stream) {
  const dim3 grid(static_cast<unsigned>(ceil_div(from.columns, block_threads)),
                  static_cast<unsigned>(std::min(ceil_div(from.rows, 4), most_block_rows)));
  launch_kernel(reinterpret_cast<const void*>(&copy_kernel),
                {.grid = grid, .threads = block_threads, .stream = stream}, from, factors, to);
}

}  // namespace garfish::detail::gpu
