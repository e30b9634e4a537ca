// NVIDIA's ModelOpt. The `config_groups` of its config.json do not imply its tensors, and are not read.

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "checkpoint/importing.hpp"
#include "checkpoint/setting_choice.hpp"
#include "checkpoint/settings.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail {
namespace {

struct Algorithm {
  std::string_view name;
  Scheme scheme;  ///< Where integers have groups, their size is a setting.
  InputRounding rounding = InputRounding::none;
};

constexpr Scheme nvfp4{WeightType::nvfp4, 16};
constexpr Scheme fp8_blocks{.weight_type = WeightType::fp8, .group_size = 128, .group_outputs = 128};
constexpr Scheme int8_groups{WeightType::int8, 128};

constexpr auto algorithms = std::to_array<Algorithm>({
    {"w4a16_awq", {WeightType::int4}},
    {"int4_awq", {WeightType::int4}},
    {"w4a8_awq", {WeightType::int4}, InputRounding::fp8_static},
    {"w8a16", {WeightType::int8, Scheme::whole_row}},
    {"int8_pb_wo", int8_groups},
    {"w8a16_fp8", fp8_per_tensor},
    {"fp8", fp8_per_tensor, InputRounding::fp8_static},
    {"fp8_per_channel_per_token", {WeightType::fp8, Scheme::whole_row}, InputRounding::fp8_per_token},
    // "wo" is for weight-only, but ModelOpt labels all block FP8 so, and vLLM rounds its activations.
    {"fp8_pb_wo", fp8_blocks, InputRounding::fp8_per_group},
    {"fp8_block_scales", fp8_blocks, InputRounding::fp8_per_group},
    {"nvfp4", nvfp4, InputRounding::nvfp4},
    {"nvfp4_awq", nvfp4, InputRounding::nvfp4},
    {"w4a16_nvfp4", nvfp4},
});

const Algorithm& algorithm_in(const Json& settings) {
  const Json name = settings["quant_algo"];
  const auto* algorithm = std::ranges::find(algorithms, name.choice(), &Algorithm::name);
  if (algorithm == algorithms.end()) refuse(name, detail::quoted(name.string()));
  return *algorithm;
}

/// config.json omits it. Whole groups leave no doubt, since only powers of two are supported.
std::int32_t int4_group_size(LayerTensors& tensors, const Json& size, std::int64_t inputs) {
  const std::int64_t groups = tensors.take_matrix("weight_scale").shape[1];
  return size.is_present() || inputs % groups != 0 ? read_group_size(size)
                                                   : static_cast<std::int32_t>(inputs / groups);
}

/// A byte holds the signed codes of two outputs, so the transposed bytes are a [K,N] matrix.
ImportedLayer import_int4(LayerTensors& tensors, const Json& group_size) {
  const StoredTensor& codes = tensors.take_matrix("weight", "U8");
  const std::int64_t outputs = 2 * codes.shape[0];
  const std::int64_t inputs = codes.shape[1];
  ImportedLayer layer(tensors, {WeightType::int4, int4_group_size(tensors, group_size, inputs)}, outputs,
                      inputs);
  layer.codes = [=, &codes] { return transposed_copy(codes, DType::int4, inputs, outputs).transposed(); };
  layer.scales =
      mapped_floats(tensors.take_floats("weight_scale", {outputs, layer.groups}), outputs, layer.groups);
  return layer;
}

ImportedLayer import_nvfp4(LayerTensors& tensors, const Json& group_size) {
  if (group_size.is_present() && group_size.integer() != nvfp4.group_size)
    refuse(group_size, concat("NVFP4 in groups of ", group_size.integer()));
  ImportedLayer layer = import_fp4(tensors, WeightType::nvfp4, tensors.take_matrix("weight", "U8"));
  layer.channel_scale = constant_row(tensors.take_scalar("weight_scale_2"), layer.outputs);
  return layer;
}

ImportedLayer import_fp8_blocks(LayerTensors& tensors, const Json& group_size) {
  if (group_size.is_present() && group_size.integer() != fp8_blocks.group_size)
    refuse(group_size, concat("FP8 in blocks of ", group_size.integer()));
  return import_bytes(tensors, fp8_blocks,
                      tensors.has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale");
}

class AlgorithmSetting final : public Setting {
 public:
  /// `own` is an entry of `quantized_layers`, or else the same as `common`.
  AlgorithmSetting(Json own, const Json& common)
      : settings_(std::move(own)), encoding_(settings_.backed_by(common)["weight_scale_encoding"]) {}

  void check_codes(LayerTensors& tensors) const override { std::ignore = weights(tensors); }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    const Algorithm& algorithm = algorithm_in(settings_);
    const Json group_size = settings_["group_size"];
    if (settings_["has_zero_point"].boolean_or(false)) refuse(settings_["has_zero_point"], "zero points");
    if (encoding_.is_present())
      refuse(encoding_, concat("scales in the encoding ", detail::quoted(encoding_.string())));
    if (algorithm.scheme == fp8_blocks) return import_fp8_blocks(tensors, group_size);
    if (algorithm.scheme == int8_groups)
      return import_bytes(tensors, {WeightType::int8, read_group_size(group_size)});
    if (algorithm.scheme.weight_bits() == 8) return import_bytes(tensors, algorithm.scheme);
    if (algorithm.scheme == nvfp4) return import_nvfp4(tensors, group_size);
    // W4A8's second scale only serves to round the weights again, to FP8. `weight_scale` is the whole scale.
    if (algorithm.rounding != InputRounding::none) tensors.disregard("weight_scale_2");
    return import_int4(tensors, group_size);
  }

  [[nodiscard]] Activations activations(LayerTensors& tensors) const override {
    const InputRounding rounding = algorithm_in(settings_).rounding;
    return {rounding, uses_input_scale(rounding) ? tensors.take_scalar("input_scale") : 1};
  }

 private:
  Json settings_;
  Json encoding_;
};

/// ModelOpt writes "MODULE*" for a module and all that is in it, and does not mean "layers.10" by
/// "layers.1*".
void add_exclusion(std::vector<Pattern>& patterns, std::string glob) {
  if (glob.size() > 1 && glob.ends_with('*') && !glob.ends_with(".*")) {
    glob.pop_back();
    patterns.push_back({glob + ".*", Pattern::Syntax::glob});
  }
  patterns.push_back({std::move(glob), Pattern::Syntax::glob});
}

}  // namespace

std::unique_ptr<Importer> modelopt_importer(const QuantizationConfig& config) {
  const Json& settings = config.settings;
  NamedSettings named;
  const auto add = [&](const Json& own) {
    return named.settings.emplace_back(std::make_unique<AlgorithmSetting>(own, settings)).get();
  };
  if (settings["quant_algo"].choice_or("") == "mixed_precision") {
    std::map<std::string, const Setting*> distinct;
    for (const auto& [layer, entry] : settings["quantized_layers"].members()) {
      if (!entry.is_present()) continue;
      const Setting*& setting = distinct[text_of(entry)];
      if (setting == nullptr) setting = add(entry);
      named.by_name.emplace(layer, setting);
    }
  } else {
    add(settings);
  }
  for (const Json& glob : settings.first_of({"exclude_modules", "ignore"}).elements()) {
    if (glob.is_present()) add_exclusion(named.excluded_patterns, glob.string());
  }
  return choosing_importer(std::move(named), config.naming);
}

}  // namespace garfish::detail
