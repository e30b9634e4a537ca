// The method that transformers calls "mxfp4". It is the only one in which vLLM reads the experts of gpt-oss.

#include <algorithm>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/expert_names.hpp"
#include "checkpoint/exporter.hpp"

namespace garfish::detail {
namespace {

constexpr Scheme mxfp4{WeightType::mxfp4, 32};
constexpr std::int64_t block_bytes = mxfp4.group_size / 2;

/// The contiguous bytes of a matrix whose rows come from each of these in turn.
std::vector<std::byte> interleaved_rows(const std::vector<Weights>& halves, ConstMatrix Weights::* part) {
  const ConstMatrix& first = halves.front().*part;
  const int bits = bit_width(first.dtype);
  const std::int64_t row_bytes = first.columns * bits / 8;
  const std::int64_t count = std::ssize(halves);
  std::vector<std::byte> bytes(count * first.rows * row_bytes);
  for (std::int64_t row = 0; row < count * first.rows; ++row) {
    const ConstMatrix& from = halves[row % count].*part;
    std::memcpy(&bytes[row * row_bytes],
                static_cast<const std::byte*>(from.data) + row / count * from.row_stride * bits / 8,
                row_bytes);
  }
  return bytes;
}

/// The names of a model's dense stacks, which are [E,K,N].
std::vector<std::string> stacks_of(const StoredModel& model) {
  std::vector<std::string> names;
  for (const std::string& module : model.expert_layers()) {
    for (const std::string_view projection : {fused_projection, down_projection})
      names.push_back(concat(module, ".", projection));
  }
  return names;
}

class Mxfp4Exporter final : public Exporter {
 public:
  Mxfp4Exporter(const StoredModel& model, const std::vector<LayerReport>& layers)
      : model_(&model), stacks_(stacks_of(model)) {
    for (const LayerReport& layer : layers) {
      if (!layer.name.ends_with(down_projection) || !layer.scheme) continue;
      const std::string_view module = experts_module_of(layer.name);
      down_shapes_[std::string(module)] = {layer.outputs, layer.inputs};
    }
  }

  [[nodiscard]] std::string config_text() const override {
    nlohmann::json config = model_->config().raw();
    config["quantization_config"] = {
        {"quant_method", "mxfp4"},
        {"modules_to_not_convert",
         {"model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"}}};
    return config.dump(2) + "\n";
  }

  [[nodiscard]] std::vector<TensorHeader> new_tensors() const override {
    const std::int64_t experts = ExpertFamily::of(model_->config()).mixture.experts;
    std::vector<TensorHeader> headers;
    const auto add = [&](const std::string& stack, std::int64_t outputs, std::int64_t inputs) {
      headers.push_back(
          {stack + "_blocks", "U8", {experts, outputs, mxfp4.group_count(inputs), block_bytes}});
      headers.push_back({stack + "_scales", "U8", {experts, outputs, mxfp4.group_count(inputs)}});
    };
    for (const auto& [module, down] : down_shapes_) {
      add(concat(module, ".", fused_projection), 2 * down[1], down[0]);
      add(concat(module, ".", down_projection), down[0], down[1]);
    }
    return headers;
  }

  [[nodiscard]] std::vector<StoredTensor> kept_tensors() const override {
    std::vector<StoredTensor> kept;
    for (const auto& [name, tensor] : model_->tensors().entries()) {
      if (std::ranges::count(stacks_, name) == 0) kept.push_back(tensor);
    }
    return kept;
  }

  /// The plan has each gate just before its up projection, and the experts in ascending order.
  std::int64_t write(const LayerReport& layer, const Weights& weights, SafetensorsWriter& writer) override {
    pending_.push_back(weights);
    if (!layer.name.ends_with(gate_projection)) {
      const std::string stack = concat(experts_module_of(layer.name), ".",
                                       pending_.size() == 2 ? fused_projection : down_projection);
      writer.append(stack + "_blocks", interleaved_rows(pending_, &Weights::codes));
      writer.append(stack + "_scales", interleaved_rows(pending_, &Weights::scales));
      pending_.clear();
    }
    return layer.outputs * mxfp4.group_count(layer.inputs) * (block_bytes + 1);
  }

 private:
  const StoredModel* model_;
  std::vector<std::string> stacks_;
  std::map<std::string, Shape> down_shapes_;  ///< [H,I], by module.
  std::vector<Weights> pending_;
};

}  // namespace

std::unique_ptr<Exporter> mxfp4_exporter(const StoredModel& model, const std::vector<LayerReport>& layers) {
  const auto is_stored = [&](const std::string& stack) { return model.tensors().find(stack) != nullptr; };
  const auto fits = [](const LayerReport& layer) {
    return layer.scheme == (ExpertMatrixName::of(layer.name) ? std::optional(mxfp4) : std::nullopt);
  };
  if (model.expert_layers().empty() ||
      ExpertFamily::of(model.config()).stack_order != StackOrder::alternating ||
      !std::ranges::all_of(stacks_of(model), is_stored) || !std::ranges::all_of(layers, fits))
    return nullptr;
  return std::make_unique<Mxfp4Exporter>(model, layers);
}

}  // namespace garfish::detail
