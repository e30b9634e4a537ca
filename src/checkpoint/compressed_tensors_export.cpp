#include "checkpoint/compressed_tensors_export.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/names.hpp"
#include "formats/input_rounding.hpp"
#include "weights/view.hpp"

namespace garfish::detail::compressed_tensors {
namespace {

std::string regex_escaped(std::string_view text) {
  std::string result;
  for (const char character : text) {
    if (std::string_view(R"(\.^$|?*+()[]{})").find(character) != std::string_view::npos) result += '\\';
    result += character;
  }
  return result;
}

/// Alternatives of a regular expression for some numbers, which come in order. Ten that differ only in their
/// last digit become one, and so do ten of those. A reader tries the alternatives on every layer, so with one
/// for each block its time would grow as the square of their count.
class NumberAlternatives {
 public:
  void add(std::string number) {
    runs_.push_back({std::move(number), 0});
    while (ends_with_ten_of_a_kind()) {
      runs_.resize(runs_.size() - 9);
      runs_.back().stem.pop_back();
      ++runs_.back().free_digits;
    }
  }

  /// Joined by "|", in as many lists as the limit on a pattern's length calls for.
  [[nodiscard]] std::vector<std::string> lists() const {
    std::vector<std::string> lists;
    for (const Run& run : runs_) {
      if (lists.empty() || lists.back().size() > max_regex_length / 2) {
        lists.push_back(run.stem);
      } else {
        lists.back() += "|" + run.stem;
      }
      for (int digit = 0; digit < run.free_digits; ++digit) lists.back() += "[0-9]";
    }
    return lists;
  }

 private:
  struct Run {
    std::string stem;
    int free_digits;

    bool operator==(const Run&) const = default;
  };

  [[nodiscard]] bool ends_with_ten_of_a_kind() const {
    if (runs_.size() < 10 || runs_.back().stem.empty()) return false;
    Run expected = runs_.back();
    expected.stem.back() = '0';
    for (auto run = runs_.end() - 10; run != runs_.end(); ++run, ++expected.stem.back()) {
      if (*run != expected) return false;
    }
    return true;
  }

  std::vector<Run> runs_;
};

/// Layers that differ only in the number of their block share one target. transformers matches targets to
/// modules, whose names gain or lose the base model's according to the class that loads the checkpoint, so
/// exact names would leave the layers of all but one class with random weights.
std::vector<std::string> targets_for(const std::vector<std::string>& layers,
                                     const Architecture& architecture) {
  constexpr std::string_view digits = "0123456789";
  std::map<std::pair<std::string, std::string>, NumberAlternatives> numbers_by_surroundings;
  for (const std::string& layer : layers) {
    const std::string name = architecture.name_in_base(layer);
    const std::size_t begin = std::min(name.find_first_of(digits), name.size());
    const std::size_t end = std::min(name.find_first_not_of(digits, begin), name.size());
    numbers_by_surroundings[{name.substr(0, begin), name.substr(end)}].add(name.substr(begin, end - begin));
  }
  const std::string base =
      architecture.is_recognized() ? concat("(", architecture.base_name(), R"(\.)?)") : "";
  std::vector<std::string> targets;
  for (const auto& [around, alternatives] : numbers_by_surroundings) {
    for (const std::string& numbers : alternatives.lists()) {
      targets.push_back(concat(regex_marker, base, regex_escaped(around.first), "(", numbers, ")",
                               regex_escaped(around.second), "$"));
    }
  }
  return targets;
}

const char* format_of(const Scheme& scheme) {
  switch (scheme.weight_type) {
    case WeightType::fp8: return "float-quantized";
    case WeightType::nvfp4: return "nvfp4-pack-quantized";
    case WeightType::mxfp4: return "mxfp4-pack-quantized";
    default: return "pack-quantized";
  }
}

const char* strategy_of(const Scheme& scheme) {
  if (scheme.weight_type == WeightType::nvfp4) return "tensor_group";
  if (scheme.group_outputs != 1) return scheme.group_outputs == Scheme::all_outputs ? "tensor" : "block";
  return scheme.group_size == Scheme::whole_row ? "channel" : "group";
}

nlohmann::json describe_weights(const Scheme& scheme) {
  const bool is_grouped = scheme.group_size != Scheme::whole_row && scheme.group_outputs == 1;
  nlohmann::json weights{{"type", has_integer_codes(scheme) ? "int" : "float"},
                         {"num_bits", scheme.weight_bits()},
                         {"symmetric", scheme.zero_kind == ZeroKind::symmetric},
                         {"strategy", strategy_of(scheme)},
                         {"group_size", is_grouped ? nlohmann::json(scheme.group_size) : nullptr},
                         {"dynamic", false},
                         {"actorder", nullptr}};
  if (scheme.group_outputs > 1) weights["block_structure"] = {scheme.group_outputs, scheme.group_size};
  if (scheme.weight_type == WeightType::nvfp4) weights["scale_dtype"] = "torch.float8_e4m3fn";
  if (scheme.weight_type == WeightType::mxfp4) weights["scale_dtype"] = "torch.uint8";
  return weights;
}

nlohmann::json describe_inputs(InputRounding rounding) {
  if (rounding == InputRounding::none) return nullptr;
  const bool is_grouped = rounding == InputRounding::fp8_per_group;
  return {{"type", "float"},
          {"num_bits", 8},
          {"symmetric", true},
          {"strategy", is_grouped ? "group" : "token"},
          {"group_size", is_grouped ? nlohmann::json(fp8_group_inputs) : nullptr},
          {"dynamic", true}};
}

/// An entry of `config_groups`, without its targets.
nlohmann::json describe_group(const Scheme& scheme) {
  return {{"format", format_of(scheme)},
          {"weights", describe_weights(scheme)},
          {"input_activations", describe_inputs(scheme.input_rounding)},
          {"output_activations", nullptr}};
}

}  // namespace

void check_exportable(const Scheme& scheme) {
  check_quantized_layer(scheme, 1, 1);
  if (scheme.zero_kind == ZeroKind::offset)
    fail(ErrorCode::unsupported, "a checkpoint cannot hold real offsets; use zero points");
  if (uses_input_scale(scheme.input_rounding)) {
    fail(ErrorCode::unsupported, "a static scale of the activations takes calibration data; use ",
         scheme.input_rounding == InputRounding::nvfp4 ? "nvfp4a16" : "scales per token or per group");
  }
  const bool spans_outputs = scheme.group_outputs == Scheme::all_outputs;
  if (scheme.group_outputs != 1 && spans_outputs != (scheme.group_size == Scheme::whole_row))
    fail(ErrorCode::unsupported, "in a checkpoint, outputs share scales only in blocks or as a whole tensor");
}

std::string config_text(const Json& config, const Architecture& architecture,
                        const std::vector<LayerReport>& layers) {
  std::map<nlohmann::json, std::vector<std::string>> layers_by_group;
  std::vector<std::string> ignored{usual_head_name};
  for (const LayerReport& layer : layers) {
    if (layer.scheme) {
      layers_by_group[describe_group(*layer.scheme)].push_back(layer.name);
    } else if (layer.name != usual_head_name && !is_embedding(layer.name)) {
      ignored.push_back(layer.name);
    }
  }
  nlohmann::json groups;
  for (const auto& [settings, names] : layers_by_group) {
    nlohmann::json group = settings;
    group["targets"] = targets_for(names, architecture);
    groups.emplace(concat("group_", groups.size()), group);
  }
  nlohmann::json result = config.raw();
  result["quantization_config"] = {{"quant_method", "compressed-tensors"},
                                   {"format", groups.front()["format"]},
                                   {"quantization_status", "compressed"},
                                   {"config_groups", groups},
                                   {"ignore", ignored}};
  return result.dump(2) + "\n";
}

}  // namespace garfish::detail::compressed_tensors
