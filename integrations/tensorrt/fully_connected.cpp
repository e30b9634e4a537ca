// TensorRT's CustomFCPluginDynamic.

#include <array>

#include "common_fields.hpp"
#include "field_layer.hpp"

namespace garfish::tensorrt {
namespace {

constexpr std::array field_names{Field{"out_dims", FieldType::int32}, type_id_field,
                                 Field{"W", FieldType::f32}, tuning_seconds_field};

std::size_t third_of_five(Shape x) {
  require(x.size() == 5 && x[3] == 1 && x[4] == 1, "x is ", x, " but must be [S, B, K, 1, 1]");
  return 2;
}

std::unique_ptr<Plugin> make(const Fields& given, const Fields* built, const Host& host) {
  const DType dtype = read_dtype(given, type_id_field.name, {DType::f32, DType::f16});
  const std::int64_t outputs = read_count(given, "out_dims");
  const std::int64_t count = given.at("W").length;
  require(count % outputs == 0, "the field W has ", count, " elements, which is no multiple of out_dims, ",
          outputs);
  const auto values = [&](const Fields& fields) { return fields.floats("W", count / outputs, outputs); };

  Fields fields = given;
  if (values(given).dtype != dtype) {
    const Buffer converted(static_cast<std::size_t>(count * bit_width(dtype) / 8), Device::cpu());
    convert(values(given), {converted.data(), dtype, {count / outputs, outputs}});
    fields = given.with({"W", float_field_type(dtype), converted.data(), count});
  }
  return make_linear_plugin(
      std::make_shared<FieldLayer>(fields, Weights::dense(values(fields).transposed()), dtype, third_of_five),
      built, host);
}

}  // namespace

constinit const PluginKind fully_connected{"CustomFCPluginDynamic", "", field_names, make};

}  // namespace garfish::tensorrt
