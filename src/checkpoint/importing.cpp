#include "checkpoint/importing.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/names.hpp"

namespace garfish::detail {

void refuse(const Json& setting, std::string_view what) {
  setting.reject(ErrorCode::unsupported, concat("asks for ", what, ", which is not supported"));
}

void expect_choice(const Json& setting, std::string_view usual) {
  const std::string choice = setting.choice_or(usual);
  if (choice != usual) refuse(setting, detail::quoted(choice));
}

WeightType integer_type(const Json& bits) {
  if (bits.integer() != 4 && bits.integer() != 8)
    refuse(bits, concat("a width of ", bits.integer(), " bits"));
  return bits.integer() == 4 ? WeightType::int4 : WeightType::int8;
}

void check_header(const StoredTensor& tensor, const TensorHeader& expected) {
  if (tensor.type == expected.type && tensor.shape == expected.shape) return;
  tensor.reject(ErrorCode::invalid_file, concat("is ", tensor.type, " ", to_string(tensor.shape),
                                                " but the config and the layer's shape need ", expected.type,
                                                " ", to_string(expected.shape)));
}

void check_layer_tensors(const std::string& layer, std::int64_t outputs, std::vector<TensorHeader> expected,
                         const TensorMap& tensors) {
  constexpr auto cache_parts =
      std::to_array<std::string_view>({"k_scale", "v_scale", "kv_scale", "k_bias", "v_bias"});
  if (const StoredTensor* bias = tensors.find(layer + ".bias")) {
    expected.push_back({bias->name, stored_type(bias->float_dtype()), {outputs}});
  }
  for (const TensorHeader& header : expected) check_header(tensors.at(header.name), header);
  for (const StoredTensor* tensor : tensors.under(layer)) {
    if (std::ranges::count(expected, tensor->name, &TensorHeader::name) > 0) continue;
    if (std::ranges::count(cache_parts, last_part(tensor->name)) > 0) continue;
    tensor->reject(ErrorCode::invalid_file, "has no place in the layer that the config describes");
  }
}

ConstMatrix keep_floats(Weights& weights, const StoredTensor& stored) {
  const Tensor tensor = stored.map_floats();
  weights.owners.push_back(tensor.owner);
  return tensor.matrix;
}

}  // namespace garfish::detail
