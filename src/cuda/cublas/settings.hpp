#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/cublas/product.hpp"
#include "tuning/exploration.hpp"

namespace garfish::detail::gpu {

/// The text that `parse_cublas_setting` reads back. The tuning cache stores this, and never cuBLASLt's opaque
/// bytes.
std::string describe_cublas_setting(const Setting& setting);
std::optional<Setting> parse_cublas_setting(const std::string& words);

/// cuBLASLt's algorithms for one product, as settings to explore.
class CublasSettings {
 public:
  CublasSettings(cublasLtHandle_t handle, const DenseShape& shape) : handle_(handle), shape_(shape) {}

  /// The heuristic's list, the best first.
  [[nodiscard]] std::vector<Setting> suggestions() const;
  [[nodiscard]] SettingSpace space() const;
  /// The algorithm with this setting. It is empty unless the algorithm can run the product, sums in f32 in a
  /// fixed order, keeps the operands' precision, and needs no more than `cublas_alignment`.
  [[nodiscard]] std::optional<cublasLtMatmulAlgo_t> build(const Setting& setting) const;

 private:
  [[nodiscard]] std::optional<cublasLtMatmulAlgo_t> start(int id) const;

  cublasLtHandle_t handle_;
  DenseShape shape_;
};

}  // namespace garfish::detail::gpu
