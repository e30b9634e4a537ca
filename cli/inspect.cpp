#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/names.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

using Json = nlohmann::ordered_json;

double bits_per_weight(std::int64_t bytes, std::int64_t weights) {
  return 8.0 * static_cast<double>(bytes) / static_cast<double>(weights);
}

Json text_or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

/// I, for a module of experts.
std::int64_t intermediate_size(const InspectedLayer& layer) {
  return layer.gate ? layer.outputs / 2 : layer.outputs;
}

std::int64_t count_weights(const InspectedLayer& layer) {
  if (!layer.mixture) return layer.outputs * layer.inputs;
  return layer.mixture->experts * (layer.outputs + intermediate_size(layer)) * layer.inputs;
}

Json to_json(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs) {
  const bool is_grouped = !scheme.is_dense() && scheme.group_size != Scheme::whole_row;
  return {{"scheme", scheme.name()},
          {"n", outputs},
          {"k", inputs},
          {"group_size", is_grouped ? scheme.group_size : inputs},
          {"group_outputs", scheme.group_outputs == Scheme::all_outputs ? outputs : scheme.group_outputs},
          {"zero_kind", zero_kind_names.at(static_cast<std::size_t>(scheme.zero_kind))},
          {"input_rounding", input_rounding_names.at(static_cast<std::size_t>(scheme.input_rounding))}};
}

Json to_json(const InspectedLayer& layer) {
  Json entry{{"name", layer.name}, {"scheme", nullptr}, {"unsupported", text_or_null(layer.unsupported)}};
  if (!layer.scheme) return entry;
  entry.update(to_json(*layer.scheme, layer.outputs, layer.inputs));
  entry.update(Json{{"bits_per_weight", bits_per_weight(layer.stored_bytes, count_weights(layer))},
                    {"act_order", layer.has_input_order},
                    {"pre_scale", layer.has_pre_scale},
                    {"bias", layer.has_bias}});
  if (!layer.mixture || !layer.down_scheme) return entry;
  entry.update(Json{{"experts", layer.mixture->experts},
                    {"top_k", layer.mixture->top_k},
                    {"gated", layer.gate.has_value()},
                    {"weights_on_input", layer.mixture->weights_on_input},
                    {"down", to_json(*layer.down_scheme, layer.inputs, intermediate_size(layer))}});
  return entry;
}

void print_json(const Inspection& model) {
  Json layers = Json::array();
  for (const InspectedLayer& layer : model.layers) layers.push_back(to_json(layer));
  Json skipped = Json::array();
  for (const InspectedLayer& layer : model.skipped)
    skipped.push_back({{"name", layer.name}, {"reason", layer.unsupported}});
  const Json result{{"producer", text_or_null(model.producer)},
                    {"unsupported", text_or_null(model.unsupported)},
                    {"layers", layers},
                    {"skipped", skipped}};
  // A path in a reason need not be UTF-8.
  print_line(result.dump(-1, ' ', true, Json::error_handler_t::replace));
}

std::string notes_on(const InspectedLayer& layer) {
  std::vector<std::string> notes;
  if (layer.mixture)
    notes.push_back(
        fmt::format("{}, top {}", counted(layer.mixture->experts, "expert"), layer.mixture->top_k));
  if (layer.gate) notes.emplace_back("gated");
  if (layer.has_input_order) notes.emplace_back("act-order");
  if (layer.has_pre_scale) notes.emplace_back("pre-scale");
  if (layer.has_bias) notes.emplace_back("bias");
  if (!layer.unsupported.empty()) notes.emplace_back("weight-only");
  return fmt::format("{}", fmt::join(notes, ", "));
}

void print_layers(const std::vector<InspectedLayer>& layers) {
  Table table("<><><", {"Layer", "N x K", "Scheme", "Bits/weight", "Notes"});
  std::size_t quantized = 0;
  std::size_t dense = 0;
  std::size_t of_experts = 0;
  std::int64_t bytes = 0;
  std::int64_t weights = 0;
  for (const InspectedLayer& layer : layers) {
    if (!layer.scheme) {
      table.add({layer.name, "-", "-", "-", "unsupported"});
      continue;
    }
    const std::int64_t size = count_weights(layer);
    table.add({layer.name, fmt::format("{} x {}", layer.outputs, layer.inputs),
               describe_schemes(*layer.scheme, layer.down_scheme.value_or(*layer.scheme)),
               fmt::format("{:.2f}", bits_per_weight(layer.stored_bytes, size)), notes_on(layer)});
    std::size_t& of_linear = layer.scheme->is_dense() ? dense : quantized;
    ++(layer.mixture ? of_experts : of_linear);
    bytes += layer.stored_bytes;
    weights += size;
  }
  table.print();
  if (weights == 0) return;
  say("{}: {}, {:.2f} bits per weight", count_layers(quantized, dense, of_experts), describe_bytes(bytes),
      bits_per_weight(bytes, weights));
}

}  // namespace

void execute(const InspectCommand& command, Device /*device*/) {
  const Inspection model = inspect(command.checkpoint.path, command.checkpoint.options);
  if (command.json) {
    print_json(model);
    return;
  }
  say("Producer: {}", model.producer.empty() ? "none; the model is not quantized" : model.producer);
  if (!model.unsupported.empty()) {
    say("Unsupported: {}", model.unsupported);
    return;
  }
  print_layers(model.layers);
  std::set<std::string_view> reasons;
  for (const InspectedLayer& layer : model.layers) {
    if (!layer.unsupported.empty() && reasons.insert(layer.unsupported).second)
      say("Unsupported: {}", layer.unsupported);
  }
  for (const InspectedLayer& layer : model.skipped) say("Skipped {}: {}", layer.name, layer.unsupported);
}

}  // namespace garfish::cli
