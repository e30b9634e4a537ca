#include "checkpoint/compressed_tensors_export.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "checkpoint/architecture.hpp"
#include "checkpoint/compressed_tensors_targets.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/tied_head.hpp"
#include "checkpoint/transformers_loader.hpp"
#include "formats/input_rounding.hpp"
#include "weights/view.hpp"

namespace garfish::detail::compressed_tensors {
namespace {

const char* format_of(const Scheme& scheme) {
  switch (scheme.weight_type) {
    case WeightType::fp8: return "float-quantized";
    case WeightType::nvfp4: return "nvfp4-pack-quantized";
    case WeightType::mxfp4: return "mxfp4-pack-quantized";
    default: return "pack-quantized";
  }
}

const char* strategy_of(const Scheme& scheme) {
  if (scheme.weight_type == WeightType::nvfp4) return "tensor_group";
  if (scheme.group_outputs != 1) return scheme.group_outputs == Scheme::all_outputs ? "tensor" : "block";
  return scheme.group_size == Scheme::whole_row ? "channel" : "group";
}

nlohmann::json describe_weights(const Scheme& scheme) {
  const bool is_grouped = scheme.group_size != Scheme::whole_row && scheme.group_outputs == 1;
  nlohmann::json weights{{"type", has_integer_codes(scheme) ? "int" : "float"},
                         {"num_bits", scheme.weight_bits()},
                         {"symmetric", scheme.zero_kind == ZeroKind::symmetric},
                         {"strategy", strategy_of(scheme)},
                         {"group_size", is_grouped ? nlohmann::json(scheme.group_size) : nullptr},
                         {"dynamic", false},
                         {"actorder", nullptr}};
  if (scheme.group_outputs > 1) weights["block_structure"] = {scheme.group_outputs, scheme.group_size};
  if (scheme.weight_type == WeightType::nvfp4) weights["scale_dtype"] = "torch.float8_e4m3fn";
  if (scheme.weight_type == WeightType::mxfp4) weights["scale_dtype"] = "torch.uint8";
  return weights;
}

nlohmann::json describe_inputs(InputRounding rounding) {
  if (rounding == InputRounding::none) return nullptr;
  if (rounding == InputRounding::nvfp4) {
    // "local" means that the groups' scales are computed in each call, under a stored global scale.
    nlohmann::json inputs = describe_weights(Scheme::parse("nvfp4"));
    inputs["dynamic"] = "local";
    return inputs;
  }
  const bool is_grouped = rounding == InputRounding::fp8_per_group;
  const bool is_static = rounding == InputRounding::fp8_static;
  const char* ungrouped = is_static ? "tensor" : "token";
  return {{"type", "float"},
          {"num_bits", 8},
          {"symmetric", true},
          {"strategy", is_grouped ? "group" : ungrouped},
          {"group_size", is_grouped ? nlohmann::json(fp8_group_inputs) : nullptr},
          {"dynamic", !is_static}};
}

/// An entry of `config_groups`, without its targets.
nlohmann::json describe_group(const Scheme& scheme) {
  return {{"format", format_of(scheme)},
          {"weights", describe_weights(scheme)},
          {"input_activations", describe_inputs(scheme.input_rounding)},
          {"output_activations", nullptr}};
}

std::vector<Scheme> schemes_of(const std::vector<LayerReport>& layers) {
  std::vector<Scheme> schemes;
  for (const LayerReport& layer : layers) {
    if (layer.scheme && std::ranges::count(schemes, *layer.scheme) == 0) schemes.push_back(*layer.scheme);
  }
  return schemes;
}

/// The same regular expressions, in which transformers finds no mention of experts, such as shared ones.
std::vector<std::string> with_experts_disguised(std::vector<std::string> targets) {
  const std::regex word("experts");
  for (std::string& target : targets) target = std::regex_replace(target, word, "expert[s]");
  return targets;
}

/// A group that transformers needs in order to convert dense tensors and experts. Its target matches no
/// layer, and is worded to tell a person who reads the config why the group is there.
nlohmann::json empty_fp8_group() {
  nlohmann::json group = describe_group(Scheme::parse("fp8a16"));
  group["targets"] = {
      concat(regex_marker, "no layer, but transformers needs it to convert dense tensors and experts")};
  return group;
}

/// Makes a reader that would give wrong outputs stop instead. It adds a key that the reader does not know,
/// and so names in an error. transformers checks the keys of a group, and vLLM only those of the group's
/// `weights`.
void add_refusals(nlohmann::json& group, const TransformersRoute& route, const StoredModel& model,
                  const std::vector<LayerReport>& layers) {
  if (!route.refusal.empty()) group[route.refusal] = true;
  const bool has_experts = std::ranges::any_of(
      layers, [](const LayerReport& layer) { return layer.scheme && ExpertMatrixName::of(layer.name); });
  if (!has_experts || ExpertFamily::of(model.config()).stack_order != StackOrder::alternating) return;
  constexpr const char* refusal =
      "vLLM would skip the experts of this checkpoint; to serve gpt-oss, quantize it to mxfp4a16";
  group["weights"][refusal] = true;
  warn(refusal);
}

}  // namespace

void check_exportable(const Scheme& scheme) {
  check_quantized_layer(scheme, 1, 1);
  if (scheme.zero_kind == ZeroKind::offset)
    fail(ErrorCode::unsupported, "a checkpoint cannot hold real offsets; use zero points");
  if (scheme.input_rounding == InputRounding::fp8_static && scheme.group_outputs > 1)
    fail(ErrorCode::unsupported, "servers take no static scale of the activations beside blocks of weights");
  if (scheme.input_rounding == InputRounding::fp8_per_group_pow2)
    fail(ErrorCode::unsupported,
         "a checkpoint cannot ask for scales that are powers of two; use fp8_per_group");
  const bool spans_outputs = scheme.group_outputs == Scheme::all_outputs;
  if (scheme.group_outputs != 1 && spans_outputs != (scheme.group_size == Scheme::whole_row))
    fail(ErrorCode::unsupported, "in a checkpoint, outputs share scales only in blocks or as a whole tensor");
}

std::string config_text(const StoredModel& model, const std::vector<LayerReport>& layers) {
  const std::vector<Scheme> schemes = schemes_of(layers);
  const TargetLists lists = target_lists(layers, schemes);
  const TransformersRoute route = route_for_transformers(model, layers);
  nlohmann::json groups;
  for (std::size_t index = 0; index < schemes.size(); ++index) {
    nlohmann::json& group = groups[concat("group_", index)] = describe_group(schemes[index]);
    group["targets"] = schemes[index] == route.experts_scheme ? lists.targets[index]
                                                              : with_experts_disguised(lists.targets[index]);
  }
  if (route.needs_fp8_group) groups["no_layers"] = empty_fp8_group();
  add_refusals(groups.front(), route, model, layers);
  nlohmann::json result = model.config().raw();
  if (std::ranges::any_of(layers, is_quantized_head)) untie_head(result);
  result["quantization_config"] = {{"quant_method", "compressed-tensors"},
                                   {"format", groups.front()["format"]},
                                   {"quantization_status", "compressed"},
                                   {"config_groups", groups},
                                   {"ignore", lists.ignore}};
  if (route.dequantizes) result["quantization_config"]["dequantize"] = true;
  if (std::ranges::any_of(layers, &LayerReport::is_transposed))
    result["quantization_config"][conv1d_setting] = true;
  return result.dump(2) + "\n";
}

}  // namespace garfish::detail::compressed_tensors
