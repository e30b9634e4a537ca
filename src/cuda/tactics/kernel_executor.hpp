#pragma once

#include <optional>

#include "backend/executor.hpp"
#include "cuda/input/input_stage.hpp"
#include "cuda/tactics/geometry.hpp"
#include "cuda/tensor_map.hpp"

namespace garfish::detail::gpu {

/// Runs a layer with one launch of a decode or batch kernel, after the input stage if that has work.
class KernelExecutor final : public Executor {
 public:
  /// `gpu` outlives the executor.
  KernelExecutor(const GpuProperties& gpu, const PackedLayout& layout, const KernelTactic& tactic,
                 Target target);

  [[nodiscard]] std::string name() const override;
  [[nodiscard]] double estimated_us(std::int64_t tokens) const override;
  [[nodiscard]] std::size_t workspace_size(std::int64_t tokens) const override;
  [[nodiscard]] std::size_t workspace_used(const ConstMatrix& x, const ConstMatrix& y) const override;
  [[nodiscard]] std::string summation_order() const override;
  [[nodiscard]] bool can_push(const Exchange& exchange) const override;
  void run(const Call& call) const override;

 private:
  [[nodiscard]] std::string family_name() const;

  const GpuProperties& gpu_;
  PackedLayout layout_;
  KernelTactic tactic_;
  Target target_;
  InputStage input_stage_;
  std::optional<TensorMapEncoder> encode_;  ///< On Hopper.
};

}  // namespace garfish::detail::gpu
