#include "checkpoint/compressed_tensors.hpp"
#include "checkpoint/importing.hpp"
#include "checkpoint/producers.hpp"
#include "core/elements.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace compressed_tensors {
namespace {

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

void check_tensors(const Layer& layer, const TensorMap& tensors) {
  if (const StoredTensor* order = tensors.find(layer.name + ".weight_g_idx"))
    order->reject(ErrorCode::unsupported, "means act-order, which is not supported");
  check_layer_tensors(layer.name, layer.outputs, layer.tensors(), tensors);
}

Buffer unpack_zeros(const Layer& layer, const std::byte* words) {
  Buffer zeros(layer.outputs * layer.groups(), Device::cpu());
  const std::uint32_t mask = ~0U >> (32 - layer.scheme.weight_bits());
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
  const auto& codes = weights.owners.emplace_back(tensors.at(concat(layer.name, codes_suffix)).map());
  weights.codes = ConstMatrix(codes.get(), layer.scheme.dtype(), {layer.outputs, layer.inputs})
                      .with_row_stride(layer.row_words() * layer.fields_per_word());
  weights.scales = keep_floats(weights, tensors.at(concat(layer.name, scales_suffix)));
  if (layer.has_zeros()) {
    const Buffer zeros = unpack_zeros(layer, tensors.at(concat(layer.name, zeros_suffix)).map().get());
    weights.owners.push_back(zeros.owner());
    weights.zeros = ConstMatrix(zeros.data(), DType::uint8, {layer.outputs, layer.groups()});
  }
  if (const StoredTensor* bias = tensors.find(layer.name + ".bias"))
    weights.bias = keep_floats(weights, *bias);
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
