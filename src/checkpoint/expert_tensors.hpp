#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/expert_stacks.hpp"
#include "checkpoint/layer_tensors.hpp"

namespace garfish::detail {

/// The modules of experts that these tensors belong to, in natural order.
std::vector<std::string> find_expert_modules(const TensorMap& tensors);

/// The tensors of one module of experts as a layer for each matrix, whether or not the file stacks them.
/// Copies share the views of stacks, so a layer's tensors last as long as any copy and the file's map.
class ExpertTensors {
 public:
  /// Throws unless each expert of the family has each matrix, and the module has nothing else.
  ExpertTensors(const std::string& module, const TensorMap& tensors, const ExpertFamily& family,
                FusedMatrices fused);

  /// The last parts of the names of an expert's matrices: one for the gate, if it has one of its own, then
  /// the up projection, and then the down projection.
  [[nodiscard]] const std::vector<std::string>& projections() const { return projections_; }
  [[nodiscard]] LayerTensors matrix(std::int32_t expert, const std::string& projection) const;

  /// Null unless the file stacks the experts.
  [[nodiscard]] const TensorMap* views() const { return views_.get(); }
  /// Of all tensors but the biases.
  [[nodiscard]] std::int64_t stored_bytes() const { return stored_bytes_; }

 private:
  [[nodiscard]] std::string name_of(std::int32_t expert, std::string_view projection) const;
  void choose_projections(const ExpertFamily& family);
  void check_complete(std::int32_t experts) const;

  std::string list_;
  std::shared_ptr<const TensorMap> views_;
  const TensorMap* matrices_;  ///< The views, or else the file's own tensors.
  std::vector<std::string> projections_;
  std::int64_t stored_bytes_ = 0;
};

}  // namespace garfish::detail
