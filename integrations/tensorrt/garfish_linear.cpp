// GarfishLinear, whose fields are the parts of `Weights`.

#include <array>

#include "common_fields.hpp"
#include "field_layer.hpp"
#include "garfish/names.hpp"

namespace garfish::tensorrt {
namespace {

constexpr std::array field_names{type_id_field,
                                 Field{"out_features", FieldType::int32},
                                 Field{"in_features", FieldType::int32},
                                 Field{"scheme", FieldType::text},
                                 Field{"group_size", FieldType::int32},
                                 Field{"group_outputs", FieldType::int32},
                                 Field{"zero_kind", FieldType::text},
                                 Field{"input_rounding", FieldType::text},
                                 Field{"input_scale", FieldType::f32},
                                 Field{"codes", FieldType::int8},
                                 Field{"scales", FieldType::f32},
                                 Field{"zeros", FieldType::int8},
                                 Field{"pre_scale", FieldType::f32},
                                 Field{"bias", FieldType::f32},
                                 Field{"channel_scale", FieldType::f32},
                                 Field{"input_order", FieldType::int32},
                                 tuning_seconds_field};

Scheme read_scheme(const Fields& fields) {
  Scheme scheme = Scheme::parse(fields.text("scheme"));
  scheme.group_size = fields.integer("group_size", scheme.group_size);
  scheme.group_outputs = fields.integer("group_outputs", scheme.group_outputs);
  if (fields.has("zero_kind"))
    scheme.zero_kind = static_cast<ZeroKind>(fields.choice("zero_kind", zero_kind_names));
  if (fields.has("input_rounding"))
    scheme.input_rounding = static_cast<InputRounding>(fields.choice("input_rounding", input_rounding_names));
  return scheme;
}

Weights read_weights(const Fields& fields, DType activation_dtype) {
  const Scheme scheme = read_scheme(fields);
  const std::int64_t outputs = read_count(fields, "out_features");
  const std::int64_t inputs = read_count(fields, "in_features");
  const LayerSpec outline{scheme, outputs, inputs, activation_dtype, scheme.scale_dtype(DType::f32)};
  static_cast<void>(outline.packed_size());  // Which checks the scheme, before sizes are derived from it.

  // For f32, f16 and bf16 the field says which it holds.
  const auto read = [&](std::string_view name, DType dtype, std::int64_t rows, std::int64_t columns) {
    return dtype <= DType::bf16 ? fields.floats(name, rows, columns)
                                : fields.matrix(name, dtype, rows, columns);
  };
  const auto optional = [&](std::string_view name, std::int64_t length) {
    return fields.has(name) ? fields.floats(name, 1, length) : ConstMatrix{};
  };
  Weights weights;
  weights.scheme = scheme;
  weights.codes = read("codes", scheme.dtype(), outputs, inputs);
  std::int64_t positions = inputs;
  if (fields.has("input_order")) {
    positions = fields.at("input_order").length;
    weights.input_order = fields.matrix("input_order", DType::int32, 1, positions);
  }
  const std::int64_t groups = scheme.group_count(positions);
  if (!scheme.is_dense() || fields.has("scales"))
    weights.scales = read("scales", outline.scale_dtype, scheme.scale_rows(outputs), groups);
  if (scheme.zero_kind == ZeroKind::symmetric) {
    require(!fields.has("zeros"), "the field zeros needs a zero_kind of point or offset");
  } else {
    weights.zeros =
        read("zeros", scheme.zero_kind == ZeroKind::point ? DType::uint8 : DType::f32, outputs, groups);
  }
  weights.pre_scale = optional("pre_scale", inputs);
  weights.bias = optional("bias", outputs);
  weights.channel_scale = optional("channel_scale", outputs);
  const bool has_input_scale =
      scheme.input_rounding == InputRounding::fp8_static || scheme.input_rounding == InputRounding::nvfp4;
  if (has_input_scale) weights.input_scale = fields.real("input_scale");
  return weights;
}

std::size_t last_axis(Shape x) {
  require(!x.empty(), "x must have a dimension");
  return x.size() - 1;
}

std::unique_ptr<Plugin> make(const Fields& given, const Fields* built, const Host& host) {
  const DType dtype = read_dtype(given, type_id_field.name, {DType::f32, DType::f16, DType::bf16});
  const Weights weights = read_weights(given, dtype);
  if (built == nullptr) {
    // Packing checks the values, and a bad one must fail the build rather than the engine's first load.
    const Buffer trial(LayerSpec::of(weights, dtype).packed_size(), host.device);
    pack(weights, dtype, trial.bytes(), host.device);
  }
  return make_linear_plugin(std::make_shared<FieldLayer>(given, weights, dtype, last_axis), built, host);
}

}  // namespace

constinit const PluginKind garfish_linear{"GarfishLinear", "", field_names, make};

}  // namespace garfish::tensorrt
