#pragma once

#include <optional>

#include "backend/executor.hpp"
#include "cuda/tactics/geometry.hpp"
#include "cuda/tensor_map.hpp"

namespace garfish::detail::gpu {

/// Runs a product with one launch of `product_kernel`.
class KernelExecutor final : public ProductExecutor {
 public:
  /// `gpu` outlives the executor.
  KernelExecutor(const GpuProperties& gpu, const PackedLayout& layout, const KernelTactic& tactic);

  [[nodiscard]] std::string name() const override { return tactic_.name(); }
  [[nodiscard]] double estimated_us(std::int64_t tokens) const override;
  [[nodiscard]] double slowdown_in_models() const override { return tactic_.slowdown_in_models(); }
  [[nodiscard]] ProductTraits traits() const override;
  [[nodiscard]] std::string summation_order() const override;
  [[nodiscard]] bool can_push(const Exchange& exchange) const override;
  void run(const Product& product) const override;

 private:
  const GpuProperties& gpu_;
  PackedLayout layout_;
  KernelTactic tactic_;
  std::optional<TensorMapEncoder> encode_;  ///< For a kernel that loads by TMA.
};

}  // namespace garfish::detail::gpu
