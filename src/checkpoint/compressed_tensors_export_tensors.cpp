#include <array>
#include <cstring>

#include "checkpoint/compressed_tensors_export.hpp"
#include "core/sizes.hpp"
#include "weights/view.hpp"

// Codes lie along each row, low bits first, as `Weights` has them too. Integer ones are unsigned and fill
// 32-bit words, as do their zero points, but those run down each column.

namespace garfish::detail::compressed_tensors {
namespace {

constexpr std::string_view shape_suffix = ".weight_shape";
constexpr std::string_view zeros_suffix = ".weight_zero_point";
constexpr std::string_view global_scale_suffix = ".weight_global_scale";
constexpr std::string_view input_scale_suffix = ".input_scale";
constexpr std::string_view input_global_scale_suffix = ".input_global_scale";

std::int64_t words_for(std::int64_t fields, const Scheme& scheme) {
  return ceil_div(fields * scheme.weight_bits(), 32);
}

TensorHeader codes_header(const ExportedLayer& layer) {
  if (layer.scheme.weight_type == WeightType::fp8)
    return {layer.name + ".weight", "F8_E4M3", {layer.outputs, layer.inputs}};
  const std::string name = layer.name + ".weight_packed";
  if (has_integer_codes(layer.scheme))
    return {name, "I32", {layer.outputs, words_for(layer.inputs, layer.scheme)}};
  return {name, "U8", {layer.outputs, layer.inputs / 2}};
}

TensorHeader scales_header(const ExportedLayer& layer) {
  const Scheme& scheme = layer.scheme;
  TensorHeader header{layer.name + ".weight_scale",
                      stored_type(layer.dense_dtype),
                      {scheme.scale_rows(layer.outputs), scheme.group_count(layer.inputs)}};
  if (scheme.weight_type == WeightType::nvfp4) header.type = "F8_E4M3";
  if (scheme.weight_type == WeightType::mxfp4) header.type = "U8";
  if (scheme.group_outputs == Scheme::all_outputs) header.shape = {1};
  return header;
}

/// The rows of a matrix, each padded with zero bits to its share of the tensor.
void write_rows(const TensorHeader& header, const ConstMatrix& matrix, SafetensorsWriter& writer) {
  const int bits = bit_width(matrix.dtype);
  const std::int64_t row_bytes = header.byte_count() / matrix.rows;
  std::vector<std::byte> bytes(header.byte_count());
  for (std::int64_t row = 0; row < matrix.rows; ++row) {
    std::memcpy(&bytes[row * row_bytes],
                static_cast<const std::byte*>(matrix.data) + row * matrix.row_stride * bits / 8,
                ceil_div(matrix.columns * bits, 8));
  }
  writer.write(header.name, bytes);
}

std::vector<std::uint32_t> zero_words(const WeightsView& weights) {
  const int bits = weights.scheme.weight_bits();
  std::vector<std::uint32_t> words(words_for(weights.outputs(), weights.scheme) * weights.groups());
  for (std::int64_t channel = 0; channel < weights.outputs(); ++channel) {
    for (std::int64_t group = 0; group < weights.groups(); ++group) {
      words[channel * bits / 32 * weights.groups() + group] |=
          static_cast<std::uint32_t>(weights.zero_point(channel, group)) << channel * bits % 32;
    }
  }
  return words;
}

}  // namespace

std::vector<TensorHeader> ExportedLayer::tensors() const {
  std::vector headers{codes_header(*this), scales_header(*this)};
  if (has_integer_codes(scheme)) headers.push_back({concat(name, shape_suffix), "I64", {2}});
  if (scheme.zero_kind == ZeroKind::point)
    headers.push_back(
        {concat(name, zeros_suffix), "I32", {words_for(outputs, scheme), scheme.group_count(inputs)}});
  if (scheme.weight_type == WeightType::nvfp4)
    headers.push_back({concat(name, global_scale_suffix), "F32", {1}});
  if (scheme.input_rounding == InputRounding::fp8_static)
    headers.push_back({concat(name, input_scale_suffix), "F32", {1}});
  if (scheme.input_rounding == InputRounding::nvfp4)
    headers.push_back({concat(name, input_global_scale_suffix), "F32", {1}});
  return headers;
}

void ExportedLayer::write(const Weights& weights, SafetensorsWriter& writer) const {
  const WeightsView view(weights);
  const auto write_values = [&](std::string_view suffix, const auto& values) {
    writer.write(concat(name, suffix), std::as_bytes(std::span(values)));
  };
  require(weights.scales.dtype == scheme.scale_dtype(dense_dtype), "its scales are ",
          garfish::name(weights.scales.dtype), " but must be ", garfish::name(dense_dtype),
          ", as the model's matrix is");
  write_rows(codes_header(*this), weights.codes, writer);
  write_rows(scales_header(*this), weights.scales, writer);
  if (has_integer_codes(scheme)) write_values(shape_suffix, std::array{outputs, inputs});
  if (scheme.zero_kind == ZeroKind::point) write_values(zeros_suffix, zero_words(view));
  if (scheme.input_rounding == InputRounding::fp8_static)
    write_values(input_scale_suffix, std::array{weights.input_scale});
  // The format's global scales divide.
  if (scheme.weight_type == WeightType::nvfp4)
    write_values(global_scale_suffix, std::array{1 / view.channel_scale_of(0)});
  if (scheme.input_rounding == InputRounding::nvfp4)
    write_values(input_global_scale_suffix, std::array{1 / weights.input_scale});
}

}  // namespace garfish::detail::compressed_tensors
