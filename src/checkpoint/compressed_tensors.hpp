#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/architecture.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/safetensors_writer.hpp"
#include "core/sizes.hpp"
#include "garfish/model.hpp"
#include "garfish/weights.hpp"

// The pack-quantized format of compressed-tensors. Codes and zero points are stored unsigned in 32-bit words,
// low bits first: codes along a row, which is how `Weights` has them too, and zero points down a column.

namespace garfish::detail::compressed_tensors {

inline constexpr const char* producer_name = "compressed-tensors";
inline constexpr const char* format_name = "pack-quantized";

inline constexpr std::string_view codes_suffix = ".weight_packed";
inline constexpr std::string_view scales_suffix = ".weight_scale";
inline constexpr std::string_view shape_suffix = ".weight_shape";
inline constexpr std::string_view zeros_suffix = ".weight_zero_point";

/// A layer's tensors, apart from its bias.
struct Layer {
  std::string name;
  Scheme scheme;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  DType scale_dtype = DType::f32;

  [[nodiscard]] int fields_per_word() const { return 32 / scheme.weight_bits(); }
  [[nodiscard]] std::int64_t row_words() const { return ceil_div(inputs, fields_per_word()); }
  [[nodiscard]] std::int64_t groups() const { return scheme.group_count(inputs); }
  [[nodiscard]] bool has_zeros() const { return scheme.zero_kind == ZeroKind::point; }

  /// The index of the word that holds a zero point, and the point's shift within it.
  [[nodiscard]] std::pair<std::int64_t, int> zero_place(std::int64_t channel, std::int64_t group) const {
    return {channel / fields_per_word() * groups() + group,
            static_cast<int>(channel % fields_per_word()) * scheme.weight_bits()};
  }

  [[nodiscard]] std::vector<TensorHeader> tensors() const {
    std::vector<TensorHeader> result{
        {concat(name, shape_suffix), "I64", {2}},
        {concat(name, codes_suffix), "I32", {outputs, row_words()}},
        {concat(name, scales_suffix), stored_type(scale_dtype), {outputs, groups()}}};
    if (has_zeros()) {
      result.push_back({concat(name, zeros_suffix), "I32", {ceil_div(outputs, fields_per_word()), groups()}});
    }
    return result;
  }
};

/// Writes the tensors of `layer` from `weights`, which are on the host and laid out as `quantize` leaves
/// them.
void write_layer(const Layer& layer, const Weights& weights, SafetensorsWriter& writer);

/// The text of a model's config.json, with a `quantization_config` added for these layers.
std::string config_text(const Json& config, const Architecture& architecture,
                        const std::vector<LayerReport>& layers);

}  // namespace garfish::detail::compressed_tensors
