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

Json to_json(const InspectedLayer& layer) {
  Json entry{{"name", layer.name}, {"scheme", nullptr}, {"unsupported", text_or_null(layer.unsupported)}};
  if (!layer.scheme) return entry;
  const Scheme& scheme = *layer.scheme;
  const bool is_grouped = !scheme.is_dense() && scheme.group_size != Scheme::whole_row;
  entry.update(Json{
      {"scheme", scheme.name()},
      {"n", layer.outputs},
      {"k", layer.inputs},
      {"bits_per_weight", bits_per_weight(layer.stored_bytes, layer.outputs * layer.inputs)},
      {"group_size", is_grouped ? scheme.group_size : layer.inputs},
      {"group_outputs", scheme.group_outputs == Scheme::all_outputs ? layer.outputs : scheme.group_outputs},
      {"zero_kind", zero_kind_names.at(static_cast<std::size_t>(scheme.zero_kind))},
      {"input_rounding", input_rounding_names.at(static_cast<std::size_t>(scheme.input_rounding))},
      {"act_order", layer.has_input_order},
      {"pre_scale", layer.has_pre_scale},
      {"bias", layer.has_bias}});
  return entry;
}

void print_json(const Inspection& model) {
  Json layers = Json::array();
  for (const InspectedLayer& layer : model.layers) layers.push_back(to_json(layer));
  const Json result{{"producer", text_or_null(model.producer)},
                    {"unsupported", text_or_null(model.unsupported)},
                    {"layers", layers}};
  // A path in a reason need not be UTF-8.
  print_line(result.dump(-1, ' ', true, Json::error_handler_t::replace));
}

std::string notes_on(const InspectedLayer& layer) {
  std::vector<std::string_view> notes;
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
  std::int64_t bytes = 0;
  std::int64_t weights = 0;
  for (const InspectedLayer& layer : layers) {
    if (!layer.scheme) {
      table.add({layer.name, "-", "-", "-", "unsupported"});
      continue;
    }
    const std::int64_t size = layer.outputs * layer.inputs;
    table.add({layer.name, fmt::format("{} x {}", layer.outputs, layer.inputs), layer.scheme->description(),
               fmt::format("{:.2f}", bits_per_weight(layer.stored_bytes, size)), notes_on(layer)});
    ++(layer.scheme->is_dense() ? dense : quantized);
    bytes += layer.stored_bytes;
    weights += size;
  }
  table.print();
  if (weights == 0) return;
  say("{} and {}: {}, {:.2f} bits per weight", counted(quantized, "quantized layer"),
      counted(dense, "dense layer"), describe_bytes(bytes), bits_per_weight(bytes, weights));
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
}

}  // namespace garfish::cli
