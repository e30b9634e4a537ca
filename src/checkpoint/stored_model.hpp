#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/architecture.hpp"
#include "checkpoint/imported_experts.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/unused_parts.hpp"

namespace garfish::detail {

/// A model's settings and the headers of its tensors, whoever wrote them.
class StoredModel {
 public:
  /// Takes the model's folder, or a file in it.
  explicit StoredModel(const Path& path);

  [[nodiscard]] const Path& folder() const { return folder_; }
  /// Absent if the folder has none.
  [[nodiscard]] const Json& config() const { return config_; }
  /// Empty for a dense model.
  [[nodiscard]] const std::string& producer() const { return quantization_.producer; }
  [[nodiscard]] const TensorMap& tensors() const { return tensors_; }
  /// The tensors alone decide these three. They are in natural order.
  [[nodiscard]] const std::vector<std::string>& quantized_layers() const { return quantized_layers_; }
  [[nodiscard]] const std::vector<std::string>& dense_layers() const { return dense_layers_; }
  [[nodiscard]] const std::vector<std::string>& expert_layers() const { return expert_layers_; }

  /// Refuses what would stand in the way of every layer. Null for a dense model.
  [[nodiscard]] std::unique_ptr<Importer> importer() const;
  /// The results refer to this object. `importer` is null for a dense model.
  [[nodiscard]] ImportedLayer import_quantized(const std::string& name, const Importer* importer,
                                               bool weight_only) const;
  [[nodiscard]] ImportedLayer import_dense(const std::string& name) const;
  [[nodiscard]] ImportedExperts import_experts(const std::string& name, const Importer* importer,
                                               bool weight_only) const;

  /// Whether a layer or module of experts whose import failed so can be left out. It can if it is unused. It
  /// also can if it is dense, in an unsupported form, and there are other layers to read: transformers runs
  /// it from its plain tensors.
  [[nodiscard]] bool can_skip(const std::string& layer, ErrorCode failure) const;

 private:
  /// Refuses a matrix of stacked experts in a scheme whose arrangement there is not known.
  void check_stackable(const LayerTensors& tensors, const Scheme& scheme, const ExpertFamily& family) const;
  [[noreturn]] void fail_without_producer(const std::string& layer) const;

  Path folder_;
  Json config_;
  QuantizationConfig quantization_;
  UnusedParts unused_;
  TensorMap tensors_;
  Conv1dLayers conv1d_;
  std::vector<std::string> quantized_layers_;
  std::vector<std::string> dense_layers_;
  std::vector<std::string> expert_layers_;
};

}  // namespace garfish::detail
