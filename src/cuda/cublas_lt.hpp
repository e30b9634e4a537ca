#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>

#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

/// y[tokens, outputs] = x[tokens, inputs] * transpose(W[outputs, inputs]), all row-major, summed in f32.
struct DenseShape {
  DType input_dtype;
  DType output_dtype;
  std::int64_t tokens;
  std::int64_t outputs;
  std::int64_t inputs;
  std::int64_t x_stride;
  std::int64_t weights_stride;
  std::int64_t y_stride;
};

/// Addresses are aligned to 16 bytes, and the workspace to 256.
struct DenseOperands {
  const void* x;
  const void* weights;
  void* y;
  void* workspace;
};

/// cuBLASLt on the GPU that was current when this was made.
class CublasLt {
 public:
  /// Both throw `ErrorCode::unavailable` if the library cannot be loaded.
  CublasLt();
  static std::size_t version();

  CublasLt(const CublasLt&) = delete;
  CublasLt& operator=(const CublasLt&) = delete;
  ~CublasLt();

  /// The heuristic's first choice among algorithms that keep partial sums in f32.
  [[nodiscard]] cublasLtMatmulAlgo_t choose(const DenseShape& shape, std::size_t workspace_size) const;

  /// Enqueues the product. Allocates nothing.
  void multiply(const DenseShape& shape, const cublasLtMatmulAlgo_t& algorithm, const DenseOperands& operands,
                std::size_t workspace_size, Stream stream) const;

 private:
  cublasLtHandle_t handle_ = nullptr;
};

}  // namespace garfish::detail::gpu
