#pragma once

#include <optional>
#include <string>

#include "backend/tactics.hpp"
#include "cuda/cublas/choices.hpp"
#include "cuda/runtime.hpp"
#include "tuning/exploration.hpp"

namespace garfish::detail::gpu {

/// Runs a dense or FP8 layer with cuBLASLt. It only takes aligned rows,
/// so every algorithm sees the alignment that it was chosen for.
class CublasExecutor final : public ProductExecutor {
 public:
  /// Runs the heuristic's choices. `gpu` outlives the executor.
  CublasExecutor(const GpuProperties& gpu, const PackedLayout& layout, std::size_t cublas_workspace_size);

  /// Whether cuBLASLt computes just what the layer's scheme says.
  [[nodiscard]] static bool can_run(const GpuProperties& gpu, const PackedLayout& layout);

  /// Enters into the contest the algorithms that can run this many tokens, until it closes.
  void search(std::int64_t tokens, Contest& contest) const;
  /// The executor that `search` entered under this name, or null if the name is not one of those.
  [[nodiscard]] std::unique_ptr<const Executor> restore(std::int64_t tokens, const std::string& name) const;

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] double estimated_us(std::int64_t tokens) const override;
  [[nodiscard]] ProductTraits traits() const override;
  [[nodiscard]] std::size_t scratch_size(std::int64_t /*tokens*/) const override {
    return cublas_workspace_size_;
  }
  void run(const Product& product) const override;

 private:
  /// The product's shape with the strides that operands have in the workspace.
  [[nodiscard]] DenseShape shape(std::int64_t tokens, DType output_dtype) const;
  [[nodiscard]] DenseShape shape(std::int64_t tokens) const {
    return shape(tokens, layout_.spec.activation_dtype);
  }
  [[nodiscard]] std::unique_ptr<const Executor> with_algorithm(std::int64_t tokens,
                                                               const Setting& setting) const;

  const GpuProperties& gpu_;
  cublasLtHandle_t handle_;
  PackedLayout layout_;
  std::size_t cublas_workspace_size_;
  Scaling scaling_;
  const CublasChoices& choices_;
  const CublasChoices& f32_choices_;  ///< For a y of f32.
  std::string name_{heuristic_tactic};
  /// A tuned algorithm. It is checked against each call's shape, and `choices_` serves the calls that it
  /// cannot run.
  std::optional<cublasLtMatmulAlgo_t> algorithm_;
};

}  // namespace garfish::detail::gpu
