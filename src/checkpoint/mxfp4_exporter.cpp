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

using Bytes = std::vector<std::byte>;

Bytes contiguous_bytes(const ConstMatrix& matrix) {
  const int bits = bit_width(matrix.dtype);
  const std::int64_t row_bytes = matrix.columns * bits / 8;
  Bytes bytes(matrix.rows * row_bytes);
  for (std::int64_t row = 0; row < matrix.rows; ++row) {
    std::memcpy(&bytes[row * row_bytes],
                static_cast<const std::byte*>(matrix.data) + row * matrix.row_stride * bits / 8, row_bytes);
  }
  return bytes;
}

/// A row of each in turn.
Bytes interleaved_rows(const Bytes& gate, const Bytes& up, std::int64_t rows) {
  const std::int64_t row_bytes = std::ssize(gate) / rows;
  Bytes bytes(2 * gate.size());
  for (std::int64_t row = 0; row < 2 * rows; ++row)
    std::memcpy(&bytes[row * row_bytes], &(row % 2 == 0 ? gate : up)[row / 2 * row_bytes], row_bytes);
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

  std::int64_t write(const LayerReport& layer, const Weights& weights, SafetensorsWriter& writer) override {
    write_part(layer, "_blocks", contiguous_bytes(weights.codes), writer);
    write_part(layer, "_scales", contiguous_bytes(weights.scales), writer);
    return layer.outputs * mxfp4.group_count(layer.inputs) * (block_bytes + 1);
  }

 private:
  void write_part(const LayerReport& layer, std::string_view suffix, Bytes bytes, SafetensorsWriter& writer) {
    const ExpertMatrixName matrix = ExpertMatrixName::of(layer.name).value_or(ExpertMatrixName());
    const std::int64_t expert = std::stoll(std::string(matrix.number));
    const bool is_down = matrix.projection == down_projection;
    const std::string stack = concat(matrix.list, ".", is_down ? down_projection : fused_projection, suffix);
    if (!is_down) {
      const auto other = waiting_halves_.extract({stack, expert});
      if (other.empty()) {
        waiting_halves_[{stack, expert}] = std::move(bytes);
        return;
      }
      bytes = matrix.projection == gate_projection ? interleaved_rows(bytes, other.mapped(), layer.outputs)
                                                   : interleaved_rows(other.mapped(), bytes, layer.outputs);
    }
    writer.write_slice(stack, expert, bytes);
  }

  const StoredModel* model_;
  std::vector<std::string> stacks_;
  std::map<std::string, Shape> down_shapes_;  ///< [H,I], by module.
  /// Of each expert's gate and up projection, the one that came first, by stack and expert.
  std::map<std::pair<std::string, std::int64_t>, Bytes> waiting_halves_;
};

}  // namespace

std::unique_ptr<Exporter> mxfp4_exporter(const StoredModel& model, const std::vector<LayerReport>& layers) {
  const auto is_stored = [&](const std::string& stack) { return model.tensors().find(stack) != nullptr; };
  const auto fits = [](const LayerReport& layer) {
    return layer.scheme == (ExpertMatrixName::of(layer.name) ? std::optional(mxfp4) : std::nullopt);
  };
  if (!std::ranges::all_of(layers, fits) ||
      ExpertFamily::of(model.config()).stack_order != StackOrder::alternating ||
      !std::ranges::all_of(stacks_of(model), is_stored))
    return nullptr;
  return std::make_unique<Mxfp4Exporter>(model, layers);
}

}  // namespace garfish::detail
