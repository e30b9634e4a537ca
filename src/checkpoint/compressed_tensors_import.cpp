// compressed-tensors, which llm-compressor writes.

#include <algorithm>
#include <ranges>
#include <tuple>

#include "checkpoint/compressed_tensors_config.hpp"
#include "checkpoint/importing.hpp"
#include "checkpoint/setting_choice.hpp"
#include "checkpoint/settings.hpp"
#include "core/elements.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {
namespace {

using compressed_tensors::Group;

constexpr std::string_view zeros_part = "weight_zero_point";

/// Unsigned codes fill 32-bit words along each row.
ImportedLayer import_words(LayerTensors& tensors, const Scheme& scheme) {
  const std::string sizes = tensors.take("weight_shape", "I64", {2}).read();
  ImportedLayer layer(tensors, scheme, load<std::int64_t>(sizes.data(), 0),
                      load<std::int64_t>(sizes.data(), 1));
  const Shape words{layer.outputs, ceil_div(layer.inputs * scheme.weight_bits(), 32)};
  layer.codes =
      mapped(tensors.take("weight_packed", "I32", words), scheme.dtype(), layer.outputs, layer.inputs);
  layer.scales = mapped_floats(tensors.take_floats("weight_scale", {layer.scale_rows, layer.groups}),
                               layer.scale_rows, layer.groups);
  return layer;
}

/// Zero points are signed bytes, or else unsigned fields of words that run down each column. They come
/// out signed if the codes are.
PartReader take_zeros(LayerTensors& tensors, const ImportedLayer& layer, bool has_signed_codes) {
  const int bits = layer.scheme.weight_bits();
  const bool are_packed = tensors.take(zeros_part).type != "I8";
  const std::int64_t rows = layer.scale_rows;
  const std::int64_t groups = layer.groups;
  const StoredTensor& stored = are_packed
                                   ? tensors.take(zeros_part, "I32", {ceil_div(rows * bits, 32), groups})
                                   : tensors.take(zeros_part, "I8", {rows, groups});
  return [=, &stored] {
    const int middle = 1 << (bits - 1);
    const std::shared_ptr<const std::byte> from = stored.map();
    const auto unsigned_point = [&](std::int64_t row, std::int64_t group) {
      if (!are_packed) return load<std::int8_t>(from.get(), row * groups + group) + middle;
      const auto word = load<std::uint32_t>(from.get(), row * bits / 32 * groups + group);
      return static_cast<int>(word >> row * bits % 32 & (2 * middle - 1));
    };
    const Buffer zeros(rows * groups, Device::cpu());
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t group = 0; group < groups; ++group)
        zeros.data()[row * groups + group] =
            std::byte(unsigned_point(row, group) - (has_signed_codes ? middle : 0));
    }
    return part_in(zeros, has_signed_codes ? DType::int8 : DType::uint8, rows, groups);
  };
}

void take_group_indices(LayerTensors& tensors, ImportedLayer& layer) {
  const StoredTensor& indices = tensors.take("weight_g_idx", "I32", {layer.inputs});
  const std::string stored = indices.read();
  for (std::int64_t input = 0; input < layer.inputs; ++input) {
    if (load<std::int32_t>(stored.data(), input) == -1) return;  // They were never filled in.
  }
  layer.assign_groups(indices);
}

ImportedLayer import_codes(LayerTensors& tensors, const Scheme& scheme, bool is_packed) {
  if (!is_packed) return import_bytes(tensors, scheme);
  if (scheme.dtype() != DType::e2m1) return import_words(tensors, scheme);
  ImportedLayer layer = import_fp4(tensors, scheme.weight_type, tensors.take_matrix("weight_packed", "U8"));
  if (scheme.weight_type == WeightType::nvfp4)
    layer.channel_scale = constant_row(1 / tensors.take_scalar("weight_global_scale"), layer.outputs);
  return layer;
}

class GroupSetting final : public Setting {
 public:
  GroupSetting(const Json& group, const Json& settings)
      : group_(group, settings["format"]), status_(settings["quantization_status"]) {}

  void check_codes(LayerTensors& tensors) const override { std::ignore = take_codes(tensors); }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    ImportedLayer layer = take_codes(tensors);
    if (layer.scheme.zero_kind == ZeroKind::point)
      layer.zeros = take_zeros(tensors, layer, !is_packed(tensors));
    if (!layer.zeros) tensors.disregard_if_zero(zeros_part);
    if ((group_.has_act_order() && layer.groups > 1) || tensors.has("weight_g_idx"))
      take_group_indices(tensors, layer);
    return layer;
  }

  [[nodiscard]] Activations activations(LayerTensors& tensors) const override {
    const InputRounding rounding = group_.input_rounding();
    tensors.disregard_if_zero("input_zero_point");
    if (rounding == InputRounding::fp8_static) return {rounding, tensors.take_scalar("input_scale")};
    if (rounding == InputRounding::nvfp4) return {rounding, 1 / tensors.take_scalar("input_global_scale")};
    return {rounding};
  }

 private:
  [[nodiscard]] bool is_packed(const LayerTensors& tensors) const {
    return group_.is_packed(tensors.has("weight_packed"));
  }

  [[nodiscard]] ImportedLayer take_codes(LayerTensors& tensors) const {
    // The status alone does not tell, as older files that are compressed say "frozen".
    if (status_.choice_or("compressed") != "compressed" && tensors.has("weight") &&
        tensors.take("weight").element_bits() > 8)
      refuse(status_, "rounding weights that were saved uncompressed");
    const bool has_packed_codes = is_packed(tensors);
    return import_codes(tensors, group_.scheme(), has_packed_codes);
  }

  Group group_;
  Json status_;
};

/// Gives each entry of `targets` or `ignore` to one of the two functions.
void read_list(const Json& list, const auto& add_name, const auto& add_pattern) {
  for (const Json& element : list.elements()) {
    if (!element.is_present()) continue;
    const std::string text = element.string();
    if (text.starts_with(regex_marker)) {
      add_pattern(Pattern{text.substr(regex_marker.size())});
    } else {
      add_name(text);
    }
  }
}

}  // namespace

std::unique_ptr<Importer> compressed_tensors_importer(const QuantizationConfig& config) {
  const Json& settings = config.settings;
  expect_choice(settings["sparsity_config"]["format"], "dense");
  if (const Json pruning = settings["moe_sparsity_config"]; pruning.is_present())
    refuse(pruning, "pruned experts");

  // The format's own reader prefers the later of two groups with the same target, and of different regular
  // expressions the first in alphabetical order.
  NamedSettings named;
  const auto groups = settings["config_groups"].members();
  for (const auto& [key, group] : groups | std::views::reverse) {
    if (!group["weights"].is_present()) continue;  // Such a group is for attention.
    const Setting* setting =
        named.settings.emplace_back(std::make_unique<GroupSetting>(group, settings)).get();
    read_list(
        group["targets"], [&](const std::string& name) { named.by_name.emplace(name, setting); },
        [&](const Pattern& pattern) { named.by_pattern.emplace_back(pattern, setting); });
  }
  std::ranges::stable_sort(named.by_pattern, {},
                           [](const auto& entry) { return std::string_view(entry.first.text); });
  read_list(
      settings["ignore"], [&](const std::string& name) { named.excluded_names.insert(name); },
      [&](const Pattern& pattern) { named.excluded_patterns.push_back(pattern); });
  return choosing_importer(std::move(named), config.naming);
}

}  // namespace garfish::detail
