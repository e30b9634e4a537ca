#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/stored_model.hpp"
#include "checkpoint/unstacking.hpp"
#include "garfish/model.hpp"

namespace garfish::detail {

/// What a `ModelPlan` holds. A layer's place is its index in `layers`.
struct PlannedModel {
  PlannedModel(const Path& folder, QuantizeModelOptions given);

  /// Throws unless the plan gives a scheme to a layer of this name.
  [[nodiscard]] std::size_t place_of(std::string_view layer) const;
  /// The layers that share its tensor-wide scales, with itself. Empty if it shares none.
  [[nodiscard]] const std::vector<std::string>& sharing_with(std::size_t place) const;
  /// The layer's stored matrix, as [N,K].
  [[nodiscard]] Tensor dense(std::size_t place) const;
  [[nodiscard]] Weights quantize(std::size_t place) const;

  QuantizeModelOptions options;
  StoredModel stored;
  ExpertModules experts;
  TensorMap tensors;  ///< With a layer for each matrix of each known expert.
  std::vector<LayerReport> layers;
  std::vector<std::vector<std::string>> shared_scales;

 private:
  /// The largest magnitude in all the layers that share the scale of its weights, or 0 if there are none.
  [[nodiscard]] float shared_magnitude(std::size_t place) const;

  std::map<std::string_view, std::size_t> places_;  ///< Of the quantized layers.
  std::map<std::size_t, std::size_t> sets_;         ///< Indices in `shared_scales`, by place.
  mutable std::mutex mutex_;
  mutable std::map<std::size_t, float> magnitudes_;  ///< Of the sets that have been scanned.
};

}  // namespace garfish::detail
