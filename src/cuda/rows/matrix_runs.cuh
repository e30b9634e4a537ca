#pragma once

#include <algorithm>
#include <cstdint>

#include "core/elements.hpp"
#include "cuda/rows/run.cuh"

// Reads and writes runs of any matrix of f32, f16 or bf16, by one or two instructions where they are aligned.
// The loops for other runs shift the values along, since registers cannot be indexed.

namespace garfish::detail::gpu {

__device__ __forceinline__ bool is_whole_run(const void* address, std::int64_t column_stride, int count) {
  return count >= Run::length && column_stride == 1 &&
         reinterpret_cast<std::uintptr_t>(address) % sizeof(uint4) == 0;
}

/// The run of a row from `column` on. Only the first `count` values are read, and the others are zero.
__device__ __forceinline__ Run read_run(const ConstMatrix& matrix, std::int64_t row, int column, int count) {
  const DType dtype = matrix.dtype;
  const auto* first =
      static_cast<const std::byte*>(matrix.data) + element_index(matrix, row, column) * byte_width(dtype);
  if (is_whole_run(first, matrix.column_stride, count)) {
    if (dtype == DType::f16) return Run::unpack<Half>(load<uint4>(first));
    if (dtype == DType::bf16) return Run::unpack<BFloat16>(load<uint4>(first));
    const auto low = load<float4>(first, 0);
    const auto high = load<float4>(first, 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
  Run run{};
#pragma unroll 1
  for (int index = std::min(count, int{Run::length}) - 1; index >= 0; --index) {
#pragma unroll
    for (int place = Run::length - 1; place > 0; --place) run.values[place] = run.values[place - 1];
    run.values[0] = load_float(first, dtype, index * matrix.column_stride);
  }
  return run;
}

/// Writes a run to this block's row, which is contiguous. Values past the row's end are dropped.
__device__ __forceinline__ void write_run(const Matrix& matrix, int column, Run run) {
  const DType dtype = matrix.dtype;
  const int count = static_cast<int>(matrix.columns) - column;
  auto* first =
      static_cast<std::byte*>(matrix.data) + (blockIdx.x * matrix.row_stride + column) * byte_width(dtype);
  float* values = run.values;
  if (!is_whole_run(first, 1, count)) {
#pragma unroll 1
    for (int index = 0; index < std::min(count, int{Run::length}); ++index) {
      store_float(first, dtype, index, values[0]);
#pragma unroll
      for (int place = 1; place < Run::length; ++place) values[place - 1] = values[place];
    }
  } else if (dtype == DType::f32) {
    store(first, 0, float4{values[0], values[1], values[2], values[3]});
    store(first, 1, float4{values[4], values[5], values[6], values[7]});
  } else {
    store(first, 0, dtype == DType::f16 ? run.pack<Half>() : run.pack<BFloat16>());
  }
}

__device__ __forceinline__ Run rounded_to(DType dtype, const Run& run) {
  if (dtype == DType::f32) return run;
  return dtype == DType::f16 ? Run::unpack<Half>(run.pack<Half>())
                             : Run::unpack<BFloat16>(run.pack<BFloat16>());
}

}  // namespace garfish::detail::gpu
