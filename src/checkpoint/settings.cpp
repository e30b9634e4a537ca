#include "checkpoint/settings.hpp"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/safetensors.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {
namespace {

/// 0 unless the whole text is a number.
std::int64_t number_in(std::string_view text) {
  std::int64_t value = 0;
  return std::from_chars(text.begin(), text.end(), value).ptr == text.end() ? value : 0;
}

}  // namespace

void refuse(const Json& setting, std::string_view what) {
  setting.reject(ErrorCode::unsupported, concat("asks for ", what, ", which is not supported"));
}

void expect_choice(const Json& setting, std::string_view usual) {
  const std::string choice = setting.choice_or(usual);
  if (choice != usual) refuse(setting, detail::quoted(choice));
}

void expect_unrounded(const Json& activation_bits) {
  if (activation_bits.is_present() && activation_bits.integer() < 16)
    refuse(activation_bits, "quantized activations");
}

/// A program announces these under its own key whichever format it exports.
void expect_plain_weights(const Json& settings) {
  const auto is_set = [&](const char* key) {
    const Json setting = settings[key];
    return setting.is_string() ||
           (setting.is_present() && setting.raw().is_structured() && !setting.raw().empty());
  };
  for (const char* key : {"rotation", "rotation_config", "rotation_configs", "hadamard_config",
                          "spinquant_config", "transform_config"}) {
    if (is_set(key)) refuse(settings[key], "rotations or other transforms");
  }
  if (is_set("adapter")) refuse(settings["adapter"], "a low-rank correction of the weights");
}

Json entry_for(const Json& entries, const std::vector<std::string>& names) {
  const auto named =
      std::ranges::find_if(names, [&](const std::string& name) { return entries[name].is_present(); });
  return named == names.end() ? Json() : entries[*named];
}

std::vector<Json> distinct_entries(std::vector<Json> entries) {
  std::set<std::string> texts;
  std::erase_if(entries, [&](const Json& entry) { return !texts.insert(text_of(entry)).second; });
  return entries;
}

std::string text_of(const Json& entry) {
  return entry.is_present() ? entry.raw().dump() : "";
}

WeightType integer_type(const Json& bits) {
  if (bits.integer() != 4 && bits.integer() != 8)
    refuse(bits, concat("a width of ", bits.integer(), " bits"));
  return bits.integer() == 4 ? WeightType::int4 : WeightType::int8;
}

std::int32_t read_group_size(const Json& size) {
  if (size.integer() == -1) return Scheme::whole_row;
  if (size.integer() < 1 || size.integer() > max_layer_dimension)
    size.reject(ErrorCode::invalid_file, "must be a number of inputs, or -1");
  return static_cast<std::int32_t>(size.integer());
}

Scheme read_fp8_blocks(const Json& sizes) {
  Shape block;
  if (sizes.is_string()) {
    const std::string text = sizes.choice_or("");
    if (const std::size_t cross = text.find('x'); cross != std::string::npos)
      block = {number_in(text.substr(0, cross)), number_in(text.substr(cross + 1))};
  } else {
    for (const Json& size : sizes.elements()) block.push_back(size.integer());
  }
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > max_layer_dimension)
    sizes.reject(ErrorCode::invalid_file, "must give a block's outputs and inputs");
  return {.weight_type = WeightType::fp8,
          .group_size = static_cast<std::int32_t>(block[1]),
          .group_outputs = static_cast<std::int32_t>(block[0])};
}

}  // namespace garfish::detail
