#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/compressed_tensors_export.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/exporter.hpp"
#include "checkpoint/unstacking.hpp"

namespace garfish::detail {
namespace {

/// The modules of experts that have a quantized layer. The others keep their tensors as they are, since
/// readers expect dense experts in the family's own layout.
std::vector<std::string> quantized_modules(const StoredModel& model, const std::vector<LayerReport>& layers) {
  std::set<std::string_view> lists;
  for (const LayerReport& layer : layers) {
    if (layer.scheme) lists.insert(experts_module_of(layer.name));
  }
  std::vector<std::string> modules = model.expert_layers();
  std::erase_if(modules, [&](const std::string& module) { return !lists.contains(list_of_experts(module)); });
  return modules;
}

class CompressedTensorsExporter final : public Exporter {
 public:
  CompressedTensorsExporter(const StoredModel& model, TensorMap tensors,
                            const std::vector<LayerReport>& layers)
      : model_(&model), tensors_(std::move(tensors)), layers_(&layers) {}

  [[nodiscard]] std::string config_text() const override {
    return compressed_tensors::config_text(*model_, *layers_);
  }

  [[nodiscard]] std::vector<TensorHeader> new_tensors() const override {
    std::vector<TensorHeader> headers;
    for (const LayerReport& layer : *layers_) {
      if (layer.scheme) std::ranges::copy(exported(layer).tensors(), std::back_inserter(headers));
    }
    return headers;
  }

  [[nodiscard]] std::vector<StoredTensor> kept_tensors() const override {
    std::set<std::string> replaced;
    for (const LayerReport& layer : *layers_) {
      if (layer.scheme) replaced.insert(layer.name + ".weight");
    }
    std::vector<StoredTensor> kept;
    for (const auto& [name, tensor] : tensors_.entries()) {
      if (!replaced.contains(name)) kept.push_back(tensor);
    }
    return kept;
  }

  std::int64_t write(const LayerReport& layer, const Weights& weights, SafetensorsWriter& writer) override {
    const compressed_tensors::ExportedLayer target = exported(layer);
    target.write(weights, writer);
    return total_bytes(target.tensors());
  }

 private:
  [[nodiscard]] compressed_tensors::ExportedLayer exported(const LayerReport& layer) const {
    return {layer.name, layer.scheme.value_or(Scheme()), layer.outputs, layer.inputs,
            tensors_.at(layer.tensor).float_dtype()};
  }

  const StoredModel* model_;
  TensorMap tensors_;
  const std::vector<LayerReport>* layers_;
};

}  // namespace

std::unique_ptr<Exporter> compressed_tensors_exporter(const StoredModel& model,
                                                      const std::vector<LayerReport>& layers) {
  return std::make_unique<CompressedTensorsExporter>(
      model, with_experts_unstacked(model, quantized_modules(model, layers)), layers);
}

}  // namespace garfish::detail
