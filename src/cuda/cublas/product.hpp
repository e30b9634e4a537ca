#pragma once

#include <cublasLt.h>

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>

#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

/// The alignment in bytes of every operand's address, and of its rows.
inline constexpr std::uint32_t cublas_alignment = 16;

inline constexpr std::int64_t block_scaling_token_multiple = 4;

/// How FP8 operands are scaled.
enum class Scaling {
  none,
  tensor,  ///< One scale for all weights.
  rows,    ///< One for each output, and one for each token.
  blocks,  ///< [N/128][K/128 rounded up to 4] for weights, and [K/128][M] for x, with M a multiple of 4.
};

/// y[tokens, outputs] = alpha * x[tokens, inputs] * transpose(W[outputs, inputs]) + bias, all row-major,
/// summed in f32.
struct DenseShape {
  DType input_dtype;
  DType output_dtype;  ///< The bias has this type too.
  bool allows_tf32 = false;
  bool has_bias = false;
  bool has_device_alpha = false;
  Scaling scaling = Scaling::none;
  std::int64_t tokens;
  std::int64_t outputs;
  std::int64_t inputs;
  std::int64_t x_stride;
  std::int64_t weights_stride;
  std::int64_t y_stride;
  std::size_t workspace_size;

  auto operator<=>(const DenseShape&) const = default;
};

/// Whether cuBLASLt is known to sum wrongly when this algorithm runs split-K with these numbers of parts and
/// inputs.
bool splits_wrongly(int algorithm, int split, std::int64_t inputs);

struct DenseOperands {
  const void* x;
  const void* weights;
  const void* bias = nullptr;
  void* y;
  void* workspace;  ///< Aligned to 256 bytes.
  float alpha = 1;
  const float* device_alpha = nullptr;
  const float* device_zero = nullptr;  ///< Goes with `device_alpha`.
  const void* weight_scales = nullptr;
  const float* x_scales = nullptr;
};

/// A product as cuBLASLt sees it. Being column-major, it sees every matrix transposed, and computes
/// transpose(y) = W * transpose(x). Nothing here allocates.
class CublasProduct {
 public:
  CublasProduct(cublasLtHandle_t handle, const DenseShape& shape);

  [[nodiscard]] std::int64_t tokens() const { return shape_.tokens; }

  static cudaDataType data_type(DType dtype);
  static cublasComputeType_t compute_type(const DenseShape& shape);
  /// A mask of the split-K reduction schemes that stay in f32. Each of them has a fixed order.
  static std::uint32_t reduction_schemes(const DenseShape& shape);
  /// The implementation flags of algorithms that keep fewer bits than the shape asks for.
  static std::uint64_t inexact_numerics(const DenseShape& shape);

  /// Fills the start of `results` with the heuristic's choices, the best first, and returns that part. Only
  /// those that `accepts` passes may run.
  std::span<cublasLtMatmulHeuristicResult_t> suggest(std::span<cublasLtMatmulHeuristicResult_t> results);
  /// Whether the algorithm can run this shape within its workspace, and meets no known defect there.
  bool accepts(const cublasLtMatmulAlgo_t& algorithm);
  void enqueue(const cublasLtMatmulAlgo_t& algorithm, const DenseOperands& operands, Stream stream);

 private:
  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value);

  void set_scales(const void* weights, const void* x);
  [[nodiscard]] bool follows_scales(const cublasLtMatmulAlgo_t& algorithm) const;
  void give_safe_tile(cublasLtMatmulAlgo_t& algorithm);

  cublasLtHandle_t handle_;
  DenseShape shape_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t weights_;
  cublasLtMatrixLayoutOpaque_t x_;
  cublasLtMatrixLayoutOpaque_t y_;
};

}  // namespace garfish::detail::gpu
