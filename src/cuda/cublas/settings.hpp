#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/cublas/product.hpp"
#include "tuning/exploration.hpp"

namespace garfish::detail::gpu {

/// Words that `parse_cublas_setting` reads back. The cache stores these, and no bytes of cuBLASLt's own.
std::string describe_cublas_setting(const Setting& setting);
std::optional<Setting> parse_cublas_setting(const std::string& words);

/// cuBLASLt's algorithms for one product, as settings to explore.
class CublasSettings {
 public:
  CublasSettings(cublasLtHandle_t handle, const DenseShape& shape) : handle_(handle), shape_(shape) {}

  /// The heuristic's list, the best first.
  [[nodiscard]] std::vector<Setting> suggestions() const;
  [[nodiscard]] SettingSpace space() const;
  /// Nothing unless it can run the product, sums in f32 in a fixed order, keeps every bit of its operands
  /// that the product asks for, and needs no more than `cublas_alignment`.
  [[nodiscard]] std::optional<cublasLtMatmulAlgo_t> build(const Setting& setting) const;

 private:
  [[nodiscard]] std::optional<cublasLtMatmulAlgo_t> start(int id) const;

  cublasLtHandle_t handle_;
  DenseShape shape_;
};

}  // namespace garfish::detail::gpu
