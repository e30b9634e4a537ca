#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/ptx/pairs.cuh"
#include "cuda/rows/row_kernels.hpp"

// A block of a row kernel has the token `blockIdx.x`, or a slice of it. Its threads take neighbouring runs.

namespace garfish::detail::gpu {

/// The activations that a thread handles at a time.
struct Run {
  static constexpr int length = run_length;
  float values[length];

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    float result = 0;
#pragma unroll
    for (const float value : values) result = std::fmax(result, std::fabs(value));
    return result;
  }

  template <class Element>
  static __device__ __forceinline__ Run unpack(const uint4& pairs) {
    const float2 x = floats_from_pair<Element>(pairs.x);
    const float2 y = floats_from_pair<Element>(pairs.y);
    const float2 z = floats_from_pair<Element>(pairs.z);
    const float2 w = floats_from_pair<Element>(pairs.w);
    return {{x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y}};
  }

  template <class Element>
  [[nodiscard]] __device__ __forceinline__ uint4 pack() const {
    const auto pair = [this](int first) {
      return pair_from_floats<Element>(values[first], values[first + 1]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

__device__ __forceinline__ int first_position() {
  return static_cast<int>(threadIdx.x) * Run::length;
}

__device__ __forceinline__ int position_step() {
  return static_cast<int>(blockDim.x) * Run::length;
}

/// The length of a row of the result, with its padding.
__device__ __forceinline__ int positions_of(const RowPass& pass) {
  return static_cast<int>(pass.to.columns);
}

/// Where this block's row starts.
template <class Element, class Void>
__device__ __forceinline__ Element* row_of(const MatrixView<Void>& matrix) {
  return static_cast<Element*>(matrix.data) + blockIdx.x * matrix.row_stride;
}

}  // namespace garfish::detail::gpu
