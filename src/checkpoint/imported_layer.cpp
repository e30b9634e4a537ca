#include "checkpoint/imported_layer.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "core/elements.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace {

constexpr std::int64_t largest_group = 256;

/// A stable sort of the inputs by group, in which each group starts at a multiple of the group size.
Part sort_inputs(const ImportedLayer& layer) {
  const std::int64_t length = layer.order_length;
  const Buffer order(length * sizeof(std::int32_t), Device::cpu());
  std::ranges::fill(order.bytes(), std::byte{0xFF});
  if (layer.group_indices == nullptr) {
    for (std::int32_t input = 0; input < layer.inputs; ++input) store(order.data(), input, input);
    return part_in(order, DType::int32, 1, length);
  }
  std::vector<std::int64_t> filled(layer.groups);
  const std::string stored = layer.group_indices->read();
  for (std::int32_t input = 0; input < layer.inputs; ++input) {
    const auto group = load<std::int32_t>(stored.data(), input);
    const std::int64_t place = group >= 0 && group < layer.groups
                                   ? group * std::int64_t{layer.scheme.group_size} + filled[group]++
                                   : length;
    if (place >= length) layer.group_indices->reject(ErrorCode::io, "was changed while in use");
    store(order.data(), place, input);
  }
  return part_in(order, DType::int32, 1, length);
}

/// The middle code for every group of a layer whose codes have been read.
ConstMatrix middle_zero_points(const Weights& weights) {
  static constexpr std::array<std::uint8_t, 3> middles{0, 8, 128};
  const bool is_signed = is_signed_integer(weights.codes.dtype);
  ConstMatrix zeros(&middles[is_signed ? 0 : weights.scheme.weight_bits() / 4],
                    is_signed ? DType::int8 : DType::uint8, {weights.outputs(), weights.scales.columns});
  zeros.row_stride = zeros.column_stride = 0;
  return zeros;
}

/// Gives each of `rows` the values of a matrix that has only one.
void spread(ConstMatrix& matrix, std::int64_t rows) {
  if (matrix.data == nullptr || matrix.rows == rows) return;
  matrix.rows = rows;
  matrix.row_stride = 0;
}

}  // namespace

ImportedLayer::ImportedLayer(const LayerTensors& tensors, const Scheme& stored, std::int64_t rows,
                             std::int64_t columns)
    : scheme(stored), outputs(rows), inputs(columns) {
  if (scheme.weight_type != WeightType::fp8 && scheme.group_outputs == Scheme::all_outputs)
    scheme.group_outputs = 1;
  if (!scheme.is_dense() && scheme.dtype() != DType::e2m1 && scheme.group_size >= inputs)
    scheme.group_size = Scheme::whole_row;
  check_scheme(tensors);
  scale_rows = stored.scale_rows(outputs);
  groups = scheme.group_count(inputs);
}

void ImportedLayer::check_scheme(const LayerTensors& tensors) const {
  try {
    check_layer(scheme, outputs, inputs);
  } catch (const Error& error) {
    fail(ErrorCode::unsupported, tensors.subject(), ": ", error.what());
  }
}

void ImportedLayer::assign_groups(const StoredTensor& indices) {
  const std::string stored = indices.read();
  std::vector<std::int64_t> counts(groups);
  bool is_scattered = false;
  for (std::int64_t input = 0; input < inputs; ++input) {
    const auto group = load<std::int32_t>(stored.data(), input);
    if (group < 0 || group >= groups)
      indices.reject(ErrorCode::invalid_file,
                     concat("puts input ", input, " in group ", group, " of ", groups));
    ++counts[group];
    is_scattered = is_scattered || (groups > 1 && group != input / scheme.group_size);
  }
  if (!is_scattered) return;

  const std::int64_t fullest = std::ranges::max(counts);
  if (fullest > largest_group) {
    indices.reject(ErrorCode::unsupported,
                   concat("puts ", fullest, " inputs in one group, past the limit of ", largest_group));
  }
  while (scheme.group_size < fullest) scheme.group_size *= 2;
  group_indices = &indices;
  order_length = (groups - 1) * scheme.group_size + std::max<std::int64_t>(counts.back(), 1);
}

Weights ImportedLayer::read() const {
  Weights weights;
  const auto keep = [&](const PartReader& reader) {
    if (!reader) return ConstMatrix();
    const Part part = reader();
    weights.owners.push_back(part.owner);
    return part.matrix;
  };
  weights.scheme = scheme;
  weights.codes = keep(codes);
  weights.scales = keep(scales);
  weights.zeros = scheme.zero_kind == ZeroKind::point && !zeros ? middle_zero_points(weights) : keep(zeros);
  weights.pre_scale = keep(pre_scale);
  weights.bias = keep(bias);
  weights.channel_scale = keep(channel_scale);
  if (order_length > 0) weights.input_order = keep([this] { return sort_inputs(*this); });
  weights.input_scale = input_scale;
  spread(weights.scales, scheme.scale_rows(outputs));
  spread(weights.zeros, outputs);
  return weights;
}

}  // namespace garfish::detail
