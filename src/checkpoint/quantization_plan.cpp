#include "checkpoint/quantization_plan.hpp"

#include <algorithm>

#include "checkpoint/names.hpp"
#include "formats/input_rounding.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace {

constexpr std::int32_t smallest_group = 16;

/// Matches what any of the patterns does. One that matches nothing is a mistake, unless it names the head.
NamePattern any_of(const std::vector<std::string>& texts, const TensorMap& tensors) {
  std::vector<NamePattern> patterns;
  for (const std::string& text : texts) {
    const NamePattern& pattern = patterns.emplace_back(user_pattern(text));
    const auto matches = [&](const auto& entry) { return pattern(std::string(parent_of(entry.first))); };
    require(pattern(usual_head_name) || std::ranges::any_of(tensors.entries(), matches), "the pattern ",
            detail::quoted(text),
            " matches no layer; use whole parts of a name, as in down_proj, layers.0 or ",
            "'*_proj', or 're:' and a regular expression");
  }
  return [patterns](const std::string& name) {
    return std::ranges::any_of(patterns, [&](const NamePattern& pattern) { return pattern(name); });
  };
}

/// Returns a note on any change.
std::string fit_fp8_weights(Scheme& scheme, const LayerReport& layer) {
  if (scheme.group_size == Scheme::whole_row ||
      (layer.inputs % scheme.group_size == 0 && layer.outputs % scheme.group_outputs == 0))
    return "";
  const std::string wanted = concat(scheme.group_outputs, " x ", scheme.group_size);
  scheme.group_size = Scheme::whole_row;
  scheme.group_outputs = 1;
  return concat("a scale per output, as ", wanted, " does not divide the layer");
}

/// Readers of the format take the group size to be inputs / groups, so no group or block may be short.
void fit_scheme(LayerReport& layer, Scheme scheme) {
  const std::int32_t wanted = scheme.group_size;
  if (scheme.weight_type == WeightType::fp8) {
    layer.note = fit_fp8_weights(scheme, layer);
  } else if (wanted != Scheme::whole_row && layer.inputs % wanted != 0) {
    if (layer.inputs % smallest_group != 0 || !has_integer_codes(scheme)) {
      layer.note = concat("no group size divides ", layer.inputs, " inputs");
      return;
    }
    while (layer.inputs % scheme.group_size != 0) scheme.group_size /= 2;
    layer.note = concat("group ", scheme.group_size, ", as ", wanted, " does not divide ", layer.inputs);
  }
  if (scheme.input_rounding == InputRounding::fp8_per_group && layer.inputs % fp8_group_inputs != 0) {
    scheme.input_rounding = InputRounding::fp8_per_token;
    layer.note += concat(layer.note.empty() ? "" : "; ", "activations scaled per token");
  }
  concerning(concat("layer ", detail::quoted(layer.name)),
             [&] { check_layer(scheme, layer.outputs, layer.inputs); });
  layer.scheme = scheme;
}

[[noreturn]] void fail_with_nothing(const std::vector<LayerReport>& layers, const Architecture& architecture,
                                    const QuantizeModelOptions& options) {
  require(architecture.is_recognized() || !options.include.empty(), "the model type ",
          detail::quoted(architecture.model_type()),
          " is not recognized; name its linear layers (--include)");
  require(!layers.empty(), "there is nothing to quantize: the model has no 2-D tensors");
  fail(ErrorCode::invalid_argument, "there is nothing to quantize: every layer would stay dense, such as ",
       detail::quoted(layers.back().name), " (", layers.back().note, ")");
}

}  // namespace

std::vector<LayerReport> plan_quantization(const TensorMap& tensors, const Architecture& architecture,
                                           const QuantizeModelOptions& options) {
  const NamePattern included = any_of(options.include, tensors);
  const NamePattern skipped = any_of(options.skip, tensors);
  const auto reason_to_stay_dense = [&](const StoredTensor& tensor, const std::string& layer) {
    if (!is_weight_matrix(tensor)) return "not a layer's weight";
    if (is_embedding(layer)) return "embedding";
    if (is_head(layer)) return "head";
    if (skipped(layer)) return "skipped";
    return architecture.is_block_layer(layer) || included(layer) ? "" : "not a known linear layer";
  };

  std::vector<LayerReport> layers;
  for (const std::string& name : tensors.names()) {
    const StoredTensor& tensor = tensors.at(name);
    if (tensor.shape.size() != 2) continue;
    LayerReport& layer = layers.emplace_back();
    layer.name = is_weight_matrix(tensor) ? parent_of(name) : name;
    layer.outputs = tensor.shape[0];
    layer.inputs = tensor.shape[1];
    layer.bytes_before = layer.bytes_after = tensor.byte_count();
    layer.note = reason_to_stay_dense(tensor, layer.name);
    if (layer.note.empty()) fit_scheme(layer, options.scheme);
  }
  if (std::ranges::none_of(layers, [](const LayerReport& layer) { return layer.scheme.has_value(); })) {
    fail_with_nothing(layers, architecture, options);
  }
  return layers;
}

}  // namespace garfish::detail
