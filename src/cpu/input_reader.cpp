#include "cpu/input_reader.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/elements.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail::cpu {
namespace {

/// Leaves out any NaN.
float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::fabs(value));
  return largest;
}

}  // namespace

bool InputReader::scales_by_row() const {
  return layout_.spec.scheme.input_rounding == InputRounding::fp8_per_token && !is_rounded(x_.rows.dtype);
}

float InputReader::largest_in_row(std::int64_t token) const {
  float largest = 0;
  for (int input_tile = 0; input_tile < layout_.input_tiles; ++input_tile)
    largest = std::max(largest, largest_magnitude(unrounded(token, input_tile)));
  return largest;
}

InputReader::Tile InputReader::tile(std::int64_t token, std::int64_t input_tile, float largest_in_row) const {
  if (is_rounded(x_.rows.dtype)) return given_rounded(token, input_tile);
  Tile values = unrounded(token, input_tile);
  const InputRounding rounding = layout_.spec.scheme.input_rounding;
  if (rounding == InputRounding::none) return values;

  const float input_scale = layout_.constants(packed_)->input_scale;
  const std::int64_t size = rounding_group(rounding, tile_inputs);
  for (std::int64_t first = 0; first < tile_inputs; first += size) {
    const std::span group = std::span(values).subspan(first, size);
    const float largest = scales_by_row() ? largest_in_row : largest_magnitude(group);
    const InputGrid grid = InputGrid::of(rounding, largest, input_scale);
    for (float& value : group) value = grid.level(rounding, value) * grid.scale;
  }
  return values;
}

InputReader::Tile InputReader::unrounded(std::int64_t token, std::int64_t input_tile) const {
  switch (x_.rows.dtype) {
    case DType::f16: return gathered<Half>(token, input_tile);
    case DType::bf16: return gathered<BFloat16>(token, input_tile);
    default: return gathered<Single>(token, input_tile);
  }
}

template <class Activation>
InputReader::Tile InputReader::gathered(std::int64_t token, std::int64_t input_tile) const {
  const ConstMatrix x = x_.rows;
  const std::int32_t* order = layout_.order(packed_);
  const float* pre_scale = layout_.pre_scale(packed_);
  Tile values{};
  for (int index = 0; index < tile_inputs; ++index) {
    const std::int64_t position = input_tile * tile_inputs + index;
    const std::int64_t input = order != nullptr ? order[position] : position;
    if (input < 0 || input >= x.columns) continue;
    const float value = load<Activation>(x.data, element_index(x, token, input)).to_float();
    values[index] = pre_scale != nullptr ? Activation::from(value * pre_scale[input]).to_float() : value;
  }
  return values;
}

InputReader::Tile InputReader::given_rounded(std::int64_t token, std::int64_t input_tile) const {
  const ConstMatrix& x = x_.rows;
  const std::int64_t group_inputs = rounding_group(layout_.spec.scheme.input_rounding, x.columns);
  const std::int64_t first = input_tile * tile_inputs;
  Tile values{};
  float scale = 1;
  for (std::int64_t input = first; input < std::min(first + tile_inputs, x.columns); ++input) {
    if (input % nvfp4_group_inputs == 0) scale = x_.given_scales(token, input / group_inputs);
    values[input - first] = load_float(x, token, input) * scale;
  }
  return values;
}

}  // namespace garfish::detail::cpu
