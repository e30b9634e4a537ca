#include "checkpoint/compressed_tensors.hpp"
#include "checkpoint/importing.hpp"

namespace garfish::detail::compressed_tensors {
namespace {

std::int32_t read_group_size(const Json& weights) {
  const Json size = weights["group_size"];
  const bool is_grouped = size.is_present() && size.integer() > 0;
  const std::string_view ungrouped = size.is_present() ? "channel" : "tensor";
  const std::string strategy = weights["strategy"].choice_or(is_grouped ? "group" : ungrouped);
  if (strategy == "channel" && !is_grouped) return Scheme::whole_row;
  if (strategy != "group" && strategy != "channel") {
    refuse(weights["strategy"], concat("scales per ", detail::quoted(strategy)));
  }
  if (strategy == "channel" || !is_grouped || size.integer() > max_layer_dimension) {
    size.reject(ErrorCode::invalid_file, concat("does not fit the strategy '", strategy, "'"));
  }
  return static_cast<std::int32_t>(size.integer());
}

Scheme read_scheme(const Json& group, const Json& common_format) {
  expect_choice(group["format"].is_present() ? group["format"] : common_format, format_name);
  for (const char* key : {"input_activations", "output_activations"}) {
    if (group[key].is_present()) refuse(group[key], "quantized activations");
  }
  const Json weights = group["weights"];
  expect_choice(weights["type"], "int");
  expect_choice(weights["dynamic"], "false");
  // The orders "weight" and "static" only steered the producer's rounding.
  const std::string order = weights["actorder"].choice_or("false");
  if (order != "false" && order != "weight" && order != "static") refuse(weights["actorder"], "act-order");
  return {.weight_type = integer_type(weights["num_bits"]),
          .group_size = read_group_size(weights),
          .zero_kind = weights["symmetric"].boolean_or(true) ? ZeroKind::symmetric : ZeroKind::point};
}

}  // namespace

Config::Config(const Json& settings) {
  if (!settings["transform_config"].members().empty()) refuse(settings["transform_config"], "transforms");
  expect_choice(settings["sparsity_config"]["format"], "dense");
  for (const auto& [name, group] : settings["config_groups"].members()) {
    targets_.add(group["targets"], read_scheme(group, settings["format"]));
  }
  ignored_.add(settings["ignore"], {});
}

std::optional<Scheme> Config::scheme_of(const std::string& layer) const {
  return ignored_.find(layer) ? std::nullopt : targets_.find(layer);
}

void Config::Targets::add(const Json& list, const Scheme& scheme) {
  for (const Json& element : list.elements()) {
    const std::string target = element.string();
    if (!target.starts_with(regex_marker)) {
      names_[target] = scheme;
    } else if (patterns_.size() < max_regex_count) {
      patterns_[target] = {regex_pattern(target), scheme};
    } else {
      refuse(list, concat("matching more than ", max_regex_count, " regular expressions"));
    }
  }
}

std::optional<Scheme> Config::Targets::find(const std::string& layer) const {
  if (names_.contains(layer)) return names_.at(layer);
  for (const auto& [text, pattern] : patterns_) {
    if (pattern.first(layer)) return pattern.second;
  }
  if (names_.contains("Linear")) return names_.at("Linear");
  return std::nullopt;
}

}  // namespace garfish::detail::compressed_tensors
