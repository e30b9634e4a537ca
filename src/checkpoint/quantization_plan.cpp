#include "checkpoint/quantization_plan.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "checkpoint/joined_layers.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/patterns.hpp"
#include "formats/input_rounding.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace {

constexpr std::int32_t smallest_group = 16;

/// One that matches nothing is a mistake, unless it names the head.
PatternList checked_patterns(const std::vector<std::string>& texts, const TensorMap& tensors) {
  std::vector<Pattern> patterns(texts.size());
  std::ranges::transform(texts, patterns.begin(), Pattern::of_user);
  const PatternList list(patterns);
  std::set<std::string> modules{usual_head_name};
  for (const auto& [name, tensor] : tensors.entries()) modules.emplace(parent_of(name));
  std::vector<bool> has_matched(texts.size());
  for (const std::string& module : modules) {
    for (const std::size_t place : list.matching(module)) has_matched[place] = true;
  }
  for (std::size_t place = 0; place < texts.size(); ++place) {
    require(has_matched[place], "the pattern ", detail::quoted(texts[place]),
            " matches no layer; use whole parts of a name, as in down_proj, layers.0 or ",
            "'*_proj', or 're:' and a regular expression");
  }
  return list;
}

/// Returns a note on any change.
std::string fit_fp8_weights(Scheme& scheme, const LayerReport& layer, std::int64_t outputs_divisor) {
  if (scheme.group_size == Scheme::whole_row ||
      (layer.inputs % scheme.group_size == 0 && outputs_divisor % scheme.group_outputs == 0))
    return "";
  const bool fits_alone = layer.inputs % scheme.group_size == 0 && layer.outputs % scheme.group_outputs == 0;
  const std::string wanted = concat(scheme.group_outputs, " x ", scheme.group_size);
  scheme.group_size = Scheme::whole_row;
  scheme.group_outputs = 1;
  return concat("a scale per output, as ", wanted, " does not divide ",
                fits_alone ? "a layer that servers join with it" : "the layer");
}

/// Readers of the format take the group size to be inputs / groups, so no group or block may be short.
/// `outputs_divisor` divides the outputs of all layers that may be joined with this one, so that they agree.
void fit_scheme(LayerReport& layer, Scheme scheme, std::int64_t outputs_divisor) {
  const std::int32_t wanted = scheme.group_size;
  if (scheme.weight_type == WeightType::fp8) {
    layer.note = fit_fp8_weights(scheme, layer, outputs_divisor);
  } else if (wanted != Scheme::whole_row && layer.inputs % wanted != 0) {
    if (layer.inputs % smallest_group != 0 || !has_integer_codes(scheme)) {
      layer.note = concat("no group size divides ", layer.inputs, " inputs");
      return;
    }
    while (layer.inputs % scheme.group_size != 0) scheme.group_size /= 2;
    layer.note = concat("group ", scheme.group_size, ", as ", wanted, " does not divide ", layer.inputs);
  }
  // Servers scale activations per token wherever weights have a scale per output.
  const bool has_lost_groups = wanted != Scheme::whole_row && scheme.group_size == Scheme::whole_row;
  if (has_fp8_groups(scheme.input_rounding) && (has_lost_groups || layer.inputs % fp8_group_inputs != 0)) {
    scheme.input_rounding = InputRounding::fp8_per_token;
    layer.note += concat(layer.note.empty() ? "" : "; ", "activations scaled per token");
  }
  concerning(concat("layer ", detail::quoted(layer.name)),
             [&] { check_layer(scheme, layer.outputs, layer.inputs); });
  layer.scheme = scheme;
}

void warn_of_split_families(const std::vector<LayerReport>& layers) {
  for (const JoinedLayer& joined : joined_layers(layers)) {
    const auto is_quantized = [&](std::size_t place) { return layers[place].scheme.has_value(); };
    const auto dense = std::ranges::find_if_not(joined.members, is_quantized);
    const auto quantized = std::ranges::find_if(joined.members, is_quantized);
    if (dense == joined.members.end() || quantized == joined.members.end()) continue;
    warn(concat("vLLM and SGLang will refuse this checkpoint: they join ",
                detail::quoted(layers[*dense].name), ", which stays dense, and ",
                detail::quoted(layers[*quantized].name),
                " into one layer. Garfish and transformers load it; to serve it, skip both or neither"));
    return;
  }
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
  const PatternList included = checked_patterns(options.include, tensors);
  const PatternList skipped = checked_patterns(options.skip, tensors);
  const auto reason_to_stay_dense = [&](const StoredTensor& tensor, const std::string& layer) {
    if (!is_weight_matrix(tensor)) return "not a layer's weight";
    if (is_embedding(layer)) return "embedding";
    if (is_head(layer)) return "head";
    if (skipped.any_matches(layer)) return "skipped";
    return architecture.is_block_layer(layer) || included.any_matches(layer) ? ""
                                                                             : "not a known linear layer";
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
  }
  for (std::vector<std::size_t>& set : joinable_sets(layers)) {
    std::erase_if(set, [&](std::size_t place) { return !layers[place].note.empty(); });
    std::int64_t outputs_divisor = 0;
    for (const std::size_t place : set) outputs_divisor = std::gcd(outputs_divisor, layers[place].outputs);
    for (const std::size_t place : set) fit_scheme(layers[place], options.scheme, outputs_divisor);
  }
  if (std::ranges::none_of(layers, [](const LayerReport& layer) { return layer.scheme.has_value(); })) {
    fail_with_nothing(layers, architecture, options);
  }
  warn_of_split_families(layers);
  return layers;
}

}  // namespace garfish::detail
