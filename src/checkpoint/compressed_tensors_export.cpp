#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "checkpoint/compressed_tensors.hpp"
#include "core/matrix_checks.hpp"
#include "weights/view.hpp"

namespace garfish::detail::compressed_tensors {
namespace {

std::vector<std::uint32_t> pack_zeros(const Layer& layer, const WeightsView& weights) {
  std::vector<std::uint32_t> words(ceil_div(layer.outputs, layer.fields_per_word()) * layer.groups());
  for (std::int64_t channel = 0; channel < layer.outputs; ++channel) {
    for (std::int64_t group = 0; group < layer.groups(); ++group) {
      const auto [word, shift] = layer.zero_place(channel, group);
      words[word] |= static_cast<std::uint32_t>(weights.zero_point(channel, group)) << shift;
    }
  }
  return words;
}

/// A copy, because the view need not reach the padding of the last row.
std::vector<std::uint32_t> code_words(const Layer& layer, const ConstMatrix& codes) {
  require(!is_signed_integer(codes.dtype) && codes.column_stride == 1 &&
              codes.row_stride == layer.row_words() * layer.fields_per_word() &&
              codes.rows == layer.outputs && codes.columns == layer.inputs,
          "the codes are not laid out as the quantizer leaves them");
  std::vector<std::uint32_t> words(layer.outputs * layer.row_words());
  std::memcpy(words.data(), codes.data, extent_bytes(codes));
  return words;
}

std::string regex_escaped(std::string_view text) {
  std::string result;
  for (const char character : text) {
    if (std::string_view(R"(\.^$|?*+()[]{})").find(character) != std::string_view::npos) result += '\\';
    result += character;
  }
  return result;
}

/// Layers that differ only in the number of their block share one target. transformers matches targets to
/// modules, whose names gain or lose the base model's according to the class that loads the checkpoint, so
/// exact names would leave the layers of all but one class with random weights.
std::vector<std::string> targets_for(const std::vector<std::string>& layers,
                                     const Architecture& architecture) {
  constexpr std::string_view digits = "0123456789";
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> numbers_by_surroundings;
  for (const std::string& layer : layers) {
    const std::string name = architecture.name_in_base(layer);
    const std::size_t begin = std::min(name.find_first_of(digits), name.size());
    const std::size_t end = std::min(name.find_first_not_of(digits, begin), name.size());
    std::vector<std::string>& lists = numbers_by_surroundings[{name.substr(0, begin), name.substr(end)}];
    if (lists.empty() || lists.back().size() > max_regex_length / 2) lists.emplace_back();
    lists.back() += concat(lists.back().empty() ? "" : "|", name.substr(begin, end - begin));
  }
  const std::string base =
      architecture.is_recognized() ? concat("(", architecture.base_name(), R"(\.)?)") : "";
  std::vector<std::string> targets;
  for (const auto& [around, lists] : numbers_by_surroundings) {
    for (const std::string& numbers : lists) {
      targets.push_back(concat(regex_marker, base, regex_escaped(around.first), "(", numbers, ")",
                               regex_escaped(around.second), "$"));
    }
  }
  return targets;
}

nlohmann::json describe_weights(const Scheme& scheme) {
  const bool is_grouped = scheme.group_size != Scheme::whole_row;
  return {{"type", "int"},
          {"num_bits", scheme.weight_bits()},
          {"symmetric", scheme.zero_kind == ZeroKind::symmetric},
          {"strategy", is_grouped ? "group" : "channel"},
          {"group_size", is_grouped ? nlohmann::json(scheme.group_size) : nullptr},
          {"dynamic", false},
          {"actorder", nullptr}};
}

}  // namespace

void write_layer(const Layer& layer, const Weights& weights, SafetensorsWriter& writer) {
  const WeightsView view(weights);
  const auto write = [&](std::string_view suffix, const auto& integers) {
    writer.write(concat(layer.name, suffix), std::as_bytes(std::span(integers)));
  };
  write(shape_suffix, std::array{layer.outputs, layer.inputs});
  write(codes_suffix, code_words(layer, weights.codes));
  if (layer.has_zeros()) write(zeros_suffix, pack_zeros(layer, view));
  writer.write(concat(layer.name, scales_suffix), weights.scales);
}

std::string config_text(const Json& config, const Architecture& architecture,
                        const std::vector<LayerReport>& layers) {
  std::map<nlohmann::json, std::vector<std::string>> layers_by_weights;
  std::vector<std::string> ignored{usual_head_name};
  for (const LayerReport& layer : layers) {
    if (layer.scheme) {
      layers_by_weights[describe_weights(*layer.scheme)].push_back(layer.name);
    } else if (layer.name != usual_head_name && !is_embedding(layer.name)) {
      ignored.push_back(layer.name);
    }
  }
  nlohmann::json groups;
  for (const auto& [weights, names] : layers_by_weights) {
    groups.emplace(concat("group_", groups.size()),
                   nlohmann::json{{"format", format_name},
                                  {"targets", targets_for(names, architecture)},
                                  {"weights", weights},
                                  {"input_activations", nullptr},
                                  {"output_activations", nullptr}});
  }
  nlohmann::json result = config.raw();
  result["quantization_config"] = {{"quant_method", producer_name},
                                   {"format", format_name},
                                   {"quantization_status", "compressed"},
                                   {"config_groups", groups},
                                   {"ignore", ignored}};
  return result.dump(2) + "\n";
}

}  // namespace garfish::detail::compressed_tensors
