#pragma once

#include <cstdint>
#include <string_view>

#include "backend/executor.hpp"
#include "cuda/cublas/choices.hpp"
#include "cuda/tactics/kernel_loader.hpp"

namespace garfish::detail::gpu {

/// Dequantize + cuBLASLt, for many tokens on GPUs without `wgmma`. It dequantizes a band of channels at a
/// time into its scratch, and cuBLASLt multiplies that band. cuBLASLt stores y itself where it can.
/// Otherwise it leaves f32 sums, and a last kernel applies the usual epilogue to them.
class ExpandingExecutor final : public ProductExecutor {
 public:
  static constexpr std::string_view tactic = "dequantize + cuBLASLt";

  /// `gpu` outlives the executor.
  ExpandingExecutor(const GpuProperties& gpu, const PackedLayout& layout);

  [[nodiscard]] std::string name() const override { return std::string(tactic); }
  [[nodiscard]] double estimated_us(std::int64_t tokens) const override;
  [[nodiscard]] ProductTraits traits() const override { return {}; }
  [[nodiscard]] std::size_t scratch_size(std::int64_t tokens) const override;
  void run(const Product& product) const override;

 private:
  static constexpr std::int64_t slab_tokens = 2048;

  [[nodiscard]] const CublasChoices& choices_for(DType output_dtype) const;
  [[nodiscard]] DenseShape shape(const Matrix& outputs, std::int64_t x_stride) const;
  [[nodiscard]] std::size_t dense_bytes() const;
  /// Multiplies x by the band of weights in the product's scratch.
  void multiply(const Product& product, const ConstMatrix& x, const Matrix& outputs, float alpha) const;
  void multiply_and_finish(const Product& product, IndexRange tiles) const;

  const GpuProperties& gpu_;
  cublasLtHandle_t handle_;
  PackedLayout layout_;
  const void* expand_;
  int band_tiles_;
  const CublasChoices& f32_choices_;
  const CublasChoices* y_choices_;  ///< Null if cuBLASLt can never store y.
};

}  // namespace garfish::detail::gpu
