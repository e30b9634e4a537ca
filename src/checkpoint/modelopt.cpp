// NVIDIA's ModelOpt. The `config_groups` of its config.json do not imply its tensors, and are not read.

#include <algorithm>
#include <array>

#include "checkpoint/importing.hpp"
#include "checkpoint/patterns.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/settings.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail {
namespace {

struct Algorithm {
  std::string_view name;
  Scheme scheme;  ///< The group size of int4 is a setting.
  InputRounding rounding = InputRounding::none;
};

constexpr Scheme nvfp4{WeightType::nvfp4, 16};

constexpr auto algorithms = std::to_array<Algorithm>({
    {"w4a16_awq", {WeightType::int4}},
    {"int4_awq", {WeightType::int4}},
    {"w4a8_awq", {WeightType::int4}, InputRounding::fp8_static},
    {"w8a16", {WeightType::int8, Scheme::whole_row}},
    {"fp8", fp8_per_tensor, InputRounding::fp8_static},
    {"fp8_per_channel_per_token", {WeightType::fp8, Scheme::whole_row}, InputRounding::fp8_per_token},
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

class ModelOptImporter final : public Importer {
 public:
  explicit ModelOptImporter(const Json& settings) : settings_(settings) {
    std::vector<Pattern> globs;
    for (const Json& glob : settings.first_of({"exclude_modules", "ignore"}).elements()) {
      if (glob.is_present()) globs.push_back({glob.string(), Pattern::Syntax::glob});
    }
    exclusions_ = PatternList(globs);
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    const Json settings = settings_of(tensors);
    const Algorithm& algorithm = algorithm_in(settings);
    if (settings["has_zero_point"].boolean_or(false)) refuse(settings["has_zero_point"], "zero points");
    if (const Json encoding = settings.backed_by(settings_)["weight_scale_encoding"]; encoding.is_present())
      refuse(encoding, concat("scales in the encoding ", detail::quoted(encoding.string())));
    if (algorithm.scheme.weight_bits() == 8) return import_bytes(tensors, algorithm.scheme);
    if (algorithm.scheme == nvfp4) return import_nvfp4(tensors, settings["group_size"]);
    // W4A8's second scale only serves to round the weights again, to FP8. `weight_scale` is the whole scale.
    if (algorithm.rounding != InputRounding::none) tensors.disregard("weight_scale_2");
    return import_int4(tensors, settings["group_size"]);
  }

  [[nodiscard]] Activations activations(LayerTensors& tensors) const override {
    const InputRounding rounding = algorithm_in(settings_of(tensors)).rounding;
    return {rounding, uses_input_scale(rounding) ? tensors.take_scalar("input_scale") : 1};
  }

 private:
  [[nodiscard]] Json settings_of(const LayerTensors& tensors) const {
    const bool is_mixed = settings_["quant_algo"].choice() == "mixed_precision";
    Json settings = is_mixed ? entry_for(settings_["quantized_layers"], tensors.names()) : settings_;
    if (!settings.is_present() || exclusions_.any_matches(tensors.name())) tensors.reject_as_unquantized();
    return settings;
  }

  Json settings_;
  PatternList exclusions_;
};

}  // namespace

std::unique_ptr<Importer> modelopt_importer(const Json& settings) {
  return std::make_unique<ModelOptImporter>(settings);
}

}  // namespace garfish::detail
