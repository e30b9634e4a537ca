#include "checkpoint/compressed_tensors_config.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/settings.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail::compressed_tensors {
namespace {

struct Format {
  std::string_view name;
  bool is_packed;
  WeightType weight_type;
};

constexpr auto formats = std::to_array<Format>({
    {"pack-quantized", true, WeightType::int4},
    {"pack-quantized", true, WeightType::int8},
    {"nvfp4-pack-quantized", true, WeightType::nvfp4},
    {"mxfp4-pack-quantized", true, WeightType::mxfp4},
    {"float-quantized", false, WeightType::fp8},
    {"int-quantized", false, WeightType::int4},
    {"int-quantized", false, WeightType::int8},
    {"naive-quantized", false, WeightType::fp8},
    {"naive-quantized", false, WeightType::int4},
    {"naive-quantized", false, WeightType::int8},
});

/// Of `weights` or `input_activations`. 0 if there is none.
std::int64_t group_size_in(const Json& numbers) {
  return numbers["group_size"].is_present() ? read_group_size(numbers["group_size"]) : 0;
}

std::string strategy_in(const Json& numbers) {
  const std::string_view ungrouped = numbers["group_size"].is_present() ? "channel" : "tensor";
  return numbers["strategy"].choice_or(group_size_in(numbers) > 0 ? "group" : ungrouped);
}

WeightType weight_type_in(const Json& weights) {
  const Json bits = weights["num_bits"];
  if (weights["type"].choice_or("int") == "int") return integer_type(bits);
  expect_choice(weights["type"], "float");
  if (!weights["symmetric"].boolean_or(true)) refuse(weights["symmetric"], "zero points beside floats");
  if (integer_type(bits) == WeightType::int8) return WeightType::fp8;
  const std::int64_t size = group_size_in(weights);
  if (size != 16 && size != 32) refuse(weights["group_size"], "FP4 in other groups than 16 or 32");
  return size == 16 ? WeightType::nvfp4 : WeightType::mxfp4;
}

}  // namespace

Scheme Group::scheme() const {
  const Json weights = group_["weights"];
  expect_choice(weights["dynamic"], "false");
  if (const Json inner = weights.first_of({"sub_block_structure", "scale_block_structure"});
      inner.is_present())
    refuse(inner, "scales for blocks inside of blocks");
  const WeightType type = weight_type_in(weights);
  const std::string strategy = strategy_in(weights);
  if (strategy == "block" && type == WeightType::fp8) return read_fp8_blocks(weights["block_structure"]);
  const bool is_grouped = strategy == "group" || (strategy == "tensor_group" && type == WeightType::nvfp4);
  if (!is_grouped && strategy != "channel" && strategy != "tensor")
    refuse(weights["strategy"], concat("scales per ", detail::quoted(strategy), " for such weights"));
  if (is_grouped != (group_size_in(weights) > 0)) {
    weights["group_size"].reject(ErrorCode::invalid_file,
                                 concat("does not fit the strategy '", strategy, "'"));
  }
  return {.weight_type = type,
          .group_size = static_cast<std::int32_t>(group_size_in(weights)),
          .zero_kind = weights["symmetric"].boolean_or(true) ? ZeroKind::symmetric : ZeroKind::point,
          .group_outputs = strategy == "tensor" ? Scheme::all_outputs : 1};
}

InputRounding Group::input_rounding() const {
  if (group_["output_activations"].is_present()) refuse(group_["output_activations"], "quantized outputs");
  const Json inputs = group_["input_activations"];
  if (!inputs.is_present()) return InputRounding::none;
  const std::string type = inputs["type"].choice_or("int");
  const std::int64_t bits = inputs["num_bits"].integer();
  const std::string dynamic = inputs["dynamic"].choice_or("false");
  const std::string strategy = strategy_in(inputs);
  const std::int64_t size = group_size_in(inputs);
  const bool is_symmetric = inputs["symmetric"].boolean_or(true);
  const std::string scale_type = inputs["scale_dtype"].choice_or("");
  const bool has_byte_scales = scale_type.ends_with("int8") || scale_type.find("float8") != std::string::npos;
  if (has_byte_scales && (bits == 8 || (size == 16 && !scale_type.ends_with("e4m3fn"))))
    refuse(inputs["scale_dtype"],
           concat("rounding the scales of activations to ", detail::quoted(scale_type)));
  if (type == "float" && is_symmetric && bits == 8) {
    if (dynamic == "false" && strategy == "tensor") return InputRounding::fp8_static;
    if (dynamic == "true" && strategy == "token") return InputRounding::fp8_per_token;
    if (dynamic == "true" && strategy == "group" && size == fp8_group_inputs)
      return InputRounding::fp8_per_group;
  }
  if (type == "float" && is_symmetric && bits == 4 && dynamic == "local" && size == 16)
    return InputRounding::nvfp4;
  refuse(inputs, concat("rounding activations to ", is_symmetric ? "" : "asymmetric ", bits, "-bit ",
                        detail::quoted(type), " with a ", dynamic == "false" ? "static" : "dynamic",
                        " scale per ", detail::quoted(strategy), size > 0 ? concat(" of ", size) : ""));
}

bool Group::is_packed(bool by_tensors) const {
  const std::string name = format_.choice_or("mixed-precision");
  const bool is_named = name != "mixed-precision";
  if (is_named && std::ranges::count(formats, name, &Format::name) == 0)
    refuse(format_, detail::quoted(name));
  const WeightType type = scheme().weight_type;
  for (const Format& format : formats) {
    if (format.weight_type == type && (is_named ? format.name == name : format.is_packed == by_tensors))
      return format.is_packed;
  }
  group_["weights"].reject(
      ErrorCode::invalid_file,
      concat("does not fit ", is_named ? concat("the format '", name, "'") : "the tensors"));
}

bool Group::has_act_order() const {
  // The orders "weight" and "static" only steered the producer's rounding.
  const Json setting = group_["weights"]["actorder"];
  const std::string order = setting.choice_or("false");
  if (order == "group" || order == "dynamic" || order == "true") return true;
  if (order != "weight" && order != "static") expect_choice(setting, "false");
  return false;
}

}  // namespace garfish::detail::compressed_tensors
