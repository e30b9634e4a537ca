#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "cuda/cublas/product.hpp"

namespace garfish::detail::gpu {

/// What cuBLASLt's heuristic suggests for a product, with any number of tokens. The heuristic is queried when
/// a layer is made, and never in a call: it allocates and locks, and in cuBLAS 13.5.1 to 13.6 it invalidates
/// a graph capture.
class CublasChoices {
 public:
  /// `shape.tokens` is ignored. The result lasts as long as the process, and equal products share it.
  static const CublasChoices& of(cublasLtHandle_t handle, DenseShape shape);

  /// The best suggestion that can run this call, whose strides may differ from the shape's.
  [[nodiscard]] const cublasLtMatmulAlgo_t& best_for(CublasProduct& product) const;

 private:
  CublasChoices(cublasLtHandle_t handle, DenseShape shape);

  std::map<std::int64_t, std::vector<cublasLtMatmulAlgo_t>> by_most_tokens_;
};

}  // namespace garfish::detail::gpu
