#include <algorithm>
#include <array>

#include "checkpoint/compressed_tensors.hpp"
#include "checkpoint/producers.hpp"
#include "core/elements.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace compressed_tensors {
namespace {

void check_header(const StoredTensor& tensor, const TensorHeader& expected) {
  if (tensor.type == expected.type && tensor.shape == expected.shape) return;
  tensor.reject(ErrorCode::invalid_file, concat("is ", tensor.type, " ", to_string(tensor.shape),
                                                " but the config and the layer's shape need ", expected.type,
                                                " ", to_string(expected.shape)));
}

Layer describe_layer(const std::string& name, const Scheme& scheme, const TensorMap& tensors) {
  const StoredTensor& shape = tensors.at(concat(name, shape_suffix));
  check_header(shape, {shape.name, "I64", {2}});
  const std::string sizes = shape.file->read(shape.offset, shape.byte_count());
  Layer layer{name, scheme, load<std::int64_t>(sizes.data(), 0), load<std::int64_t>(sizes.data(), 1),
              tensors.at(concat(name, scales_suffix)).float_dtype()};
  if (scheme.group_size >= layer.inputs) layer.scheme.group_size = Scheme::whole_row;
  concerning(concat("layer ", detail::quoted(name)),
             [&] { check_layer(layer.scheme, layer.outputs, layer.inputs); });
  return layer;
}

/// Every tensor under the layer must be understood, since one that is not would usually change the result.
void check_tensors(const Layer& layer, const TensorMap& tensors) {
  constexpr auto cache_parts =
      std::to_array<std::string_view>({"k_scale", "v_scale", "kv_scale", "k_bias", "v_bias"});
  std::vector<TensorHeader> expected = layer.tensors();
  if (const StoredTensor* bias = tensors.find(layer.name + ".bias")) {
    expected.push_back({bias->name, stored_type(bias->float_dtype()), {layer.outputs}});
  }
  for (const TensorHeader& header : expected) check_header(tensors.at(header.name), header);
  for (const StoredTensor* tensor : tensors.under(layer.name)) {
    const std::string_view part = last_part(tensor->name);
    if (std::ranges::count(expected, tensor->name, &TensorHeader::name) > 0) continue;
    if (std::ranges::count(cache_parts, part) > 0) continue;
    if (part == "weight_g_idx")
      tensor->reject(ErrorCode::unsupported, "means act-order, which is not supported");
    tensor->reject(ErrorCode::invalid_file, "has no place in the layer that the config describes");
  }
}

Buffer unpack_zeros(const Layer& layer, const std::byte* words) {
  Buffer zeros(layer.outputs * layer.groups(), Device::cpu());
  const std::uint32_t mask = (1U << layer.scheme.weight_bits()) - 1;
  for (std::int64_t channel = 0; channel < layer.outputs; ++channel) {
    for (std::int64_t group = 0; group < layer.groups(); ++group) {
      const auto [word, shift] = layer.zero_place(channel, group);
      zeros.data()[channel * layer.groups() + group] =
          std::byte(load<std::uint32_t>(words, word) >> shift & mask);
    }
  }
  return zeros;
}

Weights map_weights(const Layer& layer, const TensorMap& tensors) {
  Weights weights;
  weights.scheme = layer.scheme;
  const auto keep = [&weights](const StoredTensor& stored) {
    const Tensor tensor = stored.map_floats();
    weights.owners.push_back(tensor.owner);
    return tensor.matrix;
  };
  const auto& codes = weights.owners.emplace_back(tensors.at(concat(layer.name, codes_suffix)).map());
  const DType code_dtype = layer.scheme.weight_bits() == 4 ? DType::uint4 : DType::uint8;
  weights.codes = ConstMatrix(codes.get(), code_dtype, {layer.outputs, layer.inputs})
                      .with_row_stride(layer.row_words() * layer.fields_per_word());
  weights.scales = keep(tensors.at(concat(layer.name, scales_suffix)));
  if (layer.has_zeros()) {
    const Buffer zeros = unpack_zeros(layer, tensors.at(concat(layer.name, zeros_suffix)).map().get());
    weights.owners.push_back(zeros.owner());
    weights.zeros = ConstMatrix(zeros.data(), DType::uint8, {layer.outputs, layer.groups()});
  }
  if (const StoredTensor* bias = tensors.find(layer.name + ".bias")) weights.bias = keep(*bias);
  return weights;
}

}  // namespace
}  // namespace compressed_tensors

ImportedLayers import_compressed_tensors(const Json& settings, const TensorMap& tensors) {
  namespace format = compressed_tensors;
  const format::Config config(settings);
  ImportedLayers layers;
  for (const auto& [name, tensor] : tensors.entries()) {
    // Either part announces a layer, so that the loss of the other is noticed.
    const bool is_part = name.ends_with(format::codes_suffix) || name.ends_with(format::scales_suffix);
    const std::string layer_name(parent_of(name));
    if (!is_part || layers.contains(layer_name)) continue;
    const std::optional<Scheme> scheme = config.scheme_of(layer_name);
    if (!scheme)
      tensor.reject(ErrorCode::invalid_file, "belongs to a layer that the config leaves unquantized");
    const format::Layer layer = format::describe_layer(layer_name, *scheme, tensors);
    format::check_tensors(layer, tensors);
    layers.emplace(layer_name, [layer, &tensors] { return format::map_weights(layer, tensors); });
  }
  return layers;
}

}  // namespace garfish::detail
