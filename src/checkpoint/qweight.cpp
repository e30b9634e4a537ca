#include "checkpoint/qweight.hpp"

#include <algorithm>
#include <cstring>

#include "checkpoint/importing.hpp"
#include "checkpoint/names.hpp"
#include "core/elements.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "weights/view.hpp"

namespace garfish::detail::qweight {
namespace {

struct Layer : LayerSettings {
  std::string name;
  Packing packing;
  bool subtracts_from_words;
  std::int64_t outputs;
  std::int64_t inputs;

  [[nodiscard]] int word_fields() const { return 32 / scheme.weight_bits(); }
  [[nodiscard]] std::int64_t groups() const { return scheme.group_count(inputs); }
  [[nodiscard]] Shape codes_shape() const {
    return packing == Packing::awq ? Shape{inputs, outputs / word_fields()}
                                   : Shape{inputs / word_fields(), outputs};
  }
  [[nodiscard]] Shape zeros_shape() const { return {groups(), ceil_div(outputs, word_fields())}; }
};

const StoredTensor& matrix_at(const TensorMap& tensors, const std::string& name) {
  const StoredTensor& tensor = tensors.at(name);
  const auto fits = [](std::int64_t size) { return size >= 1 && size <= max_layer_dimension; };
  if (tensor.shape.size() != 2 || !std::ranges::all_of(tensor.shape, fits)) {
    tensor.reject(ErrorCode::invalid_file,
                  concat("is ", to_string(tensor.shape), " but must have two dimensions from 1 to ",
                         max_layer_dimension));
  }
  return tensor;
}

/// Widths and group sizes are powers of two, so no two that fit the same shapes mean different weights. That
/// is why the order of a config's rules does not matter here.
Layer describe_layer(const std::string& name, const Format& format, const TensorMap& tensors) {
  const StoredTensor& codes = matrix_at(tensors, name + ".qweight");
  const std::int64_t outputs = matrix_at(tensors, name + ".scales").shape[1];
  std::vector<Layer> layers;
  for (const LayerSettings& settings : format.settings_of(name)) {
    Layer& layer = layers.emplace_back(
        Layer{settings, name, format.packing, format.subtracts_from_words, outputs, codes.shape[0]});
    if (layer.packing != Packing::awq) layer.inputs *= layer.word_fields();
    if (layer.scheme.group_size >= layer.inputs) layer.scheme.group_size = Scheme::whole_row;
    concerning(concat("layer ", detail::quoted(name)),
               [&] { check_layer(layer.scheme, outputs, layer.inputs); });
  }
  if (layers.empty())
    codes.reject(ErrorCode::invalid_file, "belongs to a layer that the config leaves unquantized");

  const Shape& zeros_shape = tensors.at(name + ".qzeros").shape;
  const auto fits = [&](const Layer& layer) { return layer.zeros_shape() == zeros_shape; };
  const auto fitting = std::ranges::find_if(layers, fits);
  Layer layer = fitting != layers.end() ? *fitting : layers.front();
  layer.said_symmetric =
      std::ranges::all_of(layers, [&](const Layer& other) { return other.said_symmetric || !fits(other); });
  return layer;
}

/// `desc_act` alone does not tell: static groups leave the inputs in order.
void check_input_order(const Layer& layer, const StoredTensor& order) {
  const std::shared_ptr<const std::byte> groups = order.map();
  bool is_scattered = false;
  for (std::int64_t input = 0; input < layer.inputs; ++input) {
    const auto group = load<std::int32_t>(groups.get(), input);
    if (group < 0 || group >= layer.groups())
      order.reject(ErrorCode::invalid_file,
                   concat("puts input ", input, " in group ", group, " of ", layer.groups()));
    is_scattered = is_scattered || group != (layer.groups() == 1 ? 0 : input / layer.scheme.group_size);
  }
  if (is_scattered) order.reject(ErrorCode::unsupported, "means act-order, which is not supported");
}

void check_tensors(const Layer& layer, const TensorMap& tensors) {
  const StoredTensor& scales = tensors.at(layer.name + ".scales");
  if (layer.outputs % layer.word_fields() != 0)
    scales.reject(ErrorCode::invalid_file,
                  concat("has ", layer.outputs, " outputs, which do not fill whole words"));
  std::vector<TensorHeader> expected{
      {layer.name + ".qweight", "I32", layer.codes_shape()},
      {layer.name + ".qzeros", "I32", layer.zeros_shape()},
      {scales.name, stored_type(scales.float_dtype()), {layer.groups(), layer.outputs}}};
  const StoredTensor* order = tensors.find(layer.name + ".g_idx");
  if (order != nullptr) expected.push_back({order->name, "I32", {layer.inputs}});
  check_layer_tensors(layer.name, layer.outputs, expected, tensors);
  if (order != nullptr) check_input_order(layer, *order);
}

/// Puts the fields of an AWQ word in the order of their outputs.
constexpr std::uint32_t in_output_order(std::uint32_t word) {
  std::uint32_t ordered = 0;
  for (int field = 0; field < 8; ++field)
    ordered |= (word >> field * 4 & 15) << (field % 4 * 2 + field / 4) * 4;
  return ordered;
}

/// No strides can describe either packing, so the words are rearranged once.
ConstMatrix rearrange_codes(const Layer& layer, const std::byte* words, std::byte* to) {
  constexpr std::int64_t band = 64;  // Of outputs, whose rows stay in the cache while the inputs go by.
  const Shape shape = layer.codes_shape();
  start_cpu_threads();
  if (layer.packing == Packing::awq) {
    parallel_for(shape[0] * shape[1], band * band, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t word = begin; word < end; ++word)
        store(to, word, in_output_order(load<std::uint32_t>(words, word)));
    });
    return ConstMatrix(to, DType::uint4, {layer.inputs, layer.outputs}).transposed();
  }
  parallel_for(ceil_div(layer.outputs, band), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin * band; first < end * band; first += band) {
      for (std::int64_t row = 0; row < shape[0]; ++row) {
        for (std::int64_t channel = first; channel < std::min(first + band, layer.outputs); ++channel)
          store(to, channel * shape[0] + row, load<std::uint32_t>(words, row * layer.outputs + channel));
      }
    }
  });
  return {to, layer.scheme.dtype(), {layer.outputs, layer.inputs}};
}

/// The zero points as [G,N] bytes, or nothing if each is the middle code.
Buffer read_zeros(const Layer& layer, const StoredTensor& stored) {
  const int bits = layer.scheme.weight_bits();
  const std::uint32_t mask = (1U << bits) - 1;
  const std::uint32_t ones = ~0U / mask;  // A 1 in every field.
  const std::uint32_t middles = ones << (bits - 1);
  std::vector<std::uint32_t> words(layer.groups() * layer.outputs / layer.word_fields());
  std::memcpy(words.data(), stored.map().get(), words.size() * sizeof(std::uint32_t));
  const auto all_are = [&](std::uint32_t value) {
    return std::ranges::count(words, value) == std::ssize(words);
  };

  // Symmetric files of version 2 have been published with the label of version 1.
  const bool is_lowered = layer.packing == Packing::gptq_v1 && !all_are(middles);
  if (all_are(is_lowered ? middles - ones : middles)) return {};
  if (layer.said_symmetric)
    stored.reject(ErrorCode::invalid_file, "has zero points but the config says symmetric");

  Buffer zeros(layer.groups() * layer.outputs, Device::cpu());
  std::byte* to = zeros.data();
  bool may_have_lost_fields = false;
  for (const std::uint32_t word : words) {
    std::uint32_t points = layer.packing == Packing::awq ? in_output_order(word) : word;
    if (is_lowered)
      points += ones;  // To the whole word, since a zero point of 0 borrowed from the next field.
    for (int shift = 0; shift < 32; shift += bits) {
      *to++ = std::byte(points >> shift & mask);
      may_have_lost_fields = may_have_lost_fields || (word >> shift & mask) == mask;
    }
  }
  if (is_lowered && may_have_lost_fields && !layer.subtracts_from_words) {
    warn(concat("layer ", detail::quoted(layer.name),
                " has a zero point of 0, and AutoGPTQ damaged those of the ",
                "neighbouring outputs when it stored one; if it wrote this file, quantize the model again"));
  }
  return zeros;
}

Weights read_weights(const Layer& layer, const TensorMap& tensors) {
  Weights weights;
  weights.scheme = layer.scheme;
  const StoredTensor& stored = tensors.at(layer.name + ".qweight");
  const Buffer codes(stored.byte_count(), Device::cpu());
  weights.owners.push_back(codes.owner());
  weights.codes = rearrange_codes(layer, stored.map().get(), codes.data());
  weights.scales = keep_floats(weights, tensors.at(layer.name + ".scales")).transposed();
  if (const Buffer zeros = read_zeros(layer, tensors.at(layer.name + ".qzeros")); zeros.size() > 0) {
    weights.owners.push_back(zeros.owner());
    weights.scheme.zero_kind = ZeroKind::point;
    weights.zeros = ConstMatrix(zeros.data(), DType::uint8, {layer.groups(), layer.outputs}).transposed();
  }
  if (const StoredTensor* bias = tensors.find(layer.name + ".bias"))
    weights.bias = keep_floats(weights, *bias);
  return weights;
}

Json bits_in(const Json& settings) {
  return settings.first_of({"bits", "w_bit", "wbits"});
}

Json group_size_in(const Json& settings) {
  return settings.first_of({"group_size", "q_group_size"});
}

std::int32_t read_group_size(const Json& size) {
  if (size.integer() == -1) return Scheme::whole_row;
  if (size.integer() < 1 || size.integer() > max_layer_dimension)
    size.reject(ErrorCode::invalid_file, "must be a number of inputs, or -1");
  return static_cast<std::int32_t>(size.integer());
}

}  // namespace

LayerSettings LayerSettings::read(const Json& settings) {
  return {{integer_type(bits_in(settings)), read_group_size(group_size_in(settings))},
          settings["sym"].boolean_or(false)};
}

LayerSettings LayerSettings::with(const Json& overrides) const {
  LayerSettings changed = *this;
  if (const Json bits = bits_in(overrides); bits.is_present())
    changed.scheme.weight_type = integer_type(bits);
  if (const Json size = group_size_in(overrides); size.is_present())
    changed.scheme.group_size = read_group_size(size);
  changed.said_symmetric = overrides["sym"].boolean_or(said_symmetric);
  return changed;
}

ImportedLayers import_layers(const Format& format, const TensorMap& tensors) {
  ImportedLayers layers;
  for (const auto& [name, tensor] : tensors.entries()) {
    // Either part announces a layer, so that the loss of the other is noticed. AWQ also names the smoothing
    // of an activation `scales`.
    const std::string layer_name(parent_of(name));
    if ((last_part(name) != "qweight" && last_part(name) != "qzeros") || layers.contains(layer_name))
      continue;
    const Layer layer = describe_layer(layer_name, format, tensors);
    if (layer.packing == Packing::awq && layer.scheme.weight_bits() != 4)
      tensor.reject(ErrorCode::unsupported, "has 8 bits in AWQ's packing, which is not supported");
    check_tensors(layer, tensors);
    layers.emplace(layer_name, [layer, &tensors] { return read_weights(layer, tensors); });
  }
  return layers;
}

}  // namespace garfish::detail::qweight
