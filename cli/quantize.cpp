#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <span>

#include "host.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

Scheme scheme_of(const QuantizeCommand& command) {
  const ZeroKind usual = command.method == QuantizeMethod::absmax ? ZeroKind::symmetric : ZeroKind::point;
  if (command.method != QuantizeMethod::search && command.scheme.zero_kind.value_or(usual) != usual)
    throw UsageError(
        "--method absmax is symmetric and minmax has zero points; only search takes either --zero-kind");
  return command.scheme.applied_to(model_scheme(command.scheme.name.value_or("w4a16"), command.method));
}

/// The name of an expert's matrix with "*" for the expert's number. Any other name stays.
std::string for_all_experts(std::string_view layer) {
  constexpr std::string_view list = ".experts.";
  const std::size_t start = layer.find(list);
  const std::size_t end = layer.rfind('.');
  if (start == std::string_view::npos || end < start + list.size()) return std::string(layer);
  return fmt::format("{}*{}", layer.substr(0, start + list.size()), layer.substr(end));
}

/// A note that only some of the experts have comes with their number.
std::string notes_of(const std::vector<const LayerReport*>& experts) {
  std::map<std::string_view, std::size_t> counts;
  for (const LayerReport* layer : experts) {
    if (!layer->note.empty()) ++counts[layer->note];
  }
  std::vector<std::string> notes;
  notes.reserve(counts.size());
  for (const auto& [note, count] : counts)
    notes.push_back(count == experts.size() ? std::string(note)
                                            : fmt::format("{}: {}", counted(count, "expert"), note));
  return fmt::format("{}", fmt::join(notes, "; "));
}

/// One row for each projection of all a module's experts, with their bytes together and their largest error.
std::vector<LayerReport> with_experts_folded(const std::vector<LayerReport>& layers) {
  std::vector<std::vector<const LayerReport*>> sets;
  std::map<std::string, std::size_t> places;
  for (const LayerReport& layer : layers) {
    const auto [entry, is_new] = places.try_emplace(for_all_experts(layer.name), sets.size());
    if (is_new) sets.emplace_back();
    sets[entry->second].push_back(&layer);
  }
  std::vector<LayerReport> rows;
  for (const std::vector<const LayerReport*>& set : sets) {
    LayerReport& row = rows.emplace_back(*set.front());
    row.name = for_all_experts(row.name);
    row.note = notes_of(set);
    for (const LayerReport* other : std::span(set).subspan(1)) {
      row.bytes_before += other->bytes_before;
      row.bytes_after += other->bytes_after;
      row.relative_error = std::max(row.relative_error, other->relative_error);
    }
  }
  return rows;
}

ModelReport quantize_with_progress(const QuantizeCommand& command, Device device, const Host& host) {
  Progress progress;
  const auto show = [&](std::string_view layer, std::size_t done, std::size_t total) {
    // A line for each matrix would make tens of thousands, so the first expert stands for its module.
    const std::string step = for_all_experts(layer);
    if (step == layer || layer.find(".experts.0.") != std::string_view::npos)
      progress.show(step, done, total);
  };
  const QuantizeModelOptions options{
      .scheme = scheme_of(command),
      .method = command.method,
      .include = command.include,
      .skip = command.skip,
      .device = device,
      .if_exists = command.output.if_exists(),
      .progress = show,
      .symmetric_experts = command.method == QuantizeMethod::search && !command.scheme.zero_kind};
  announce(device);
  ModelWriter writer(command.model, command.output.path, options);
  if (command.calibrates) host.calibrate(writer, command, device);
  return writer.commit();
}

void print_layers(const std::vector<LayerReport>& layers) {
  Table table("<><>>><", {"Layer", "N x K", "Scheme", "Before", "After", "Error", "Note"});
  for (const LayerReport& layer : layers) {
    table.add({layer.name, fmt::format("{} x {}", layer.outputs, layer.inputs),
               layer.scheme ? layer.scheme->description() : "dense", describe_bytes(layer.bytes_before),
               describe_bytes(layer.bytes_after),
               layer.scheme ? fmt::format("{:.2f}%", 100 * layer.relative_error) : "-", layer.note});
  }
  table.print();
}

void print_summary(const ModelReport& report) {
  std::size_t quantized = 0;
  double errors = 0;
  for (const LayerReport& layer : report.layers) {
    if (layer.scheme) ++quantized;
    errors += layer.relative_error;
  }
  const LayerReport& worst = *std::ranges::max_element(report.layers, {}, &LayerReport::relative_error);
  say("Quantized {} and left {} dense", counted(quantized, "layer"), report.layers.size() - quantized);
  say("Size: {} -> {} ({:.2f}x smaller)", describe_bytes(report.bytes_before),
      describe_bytes(report.bytes_after),
      static_cast<double>(report.bytes_before) / static_cast<double>(report.bytes_after));
  say("Error of the weights: {:.2f}% on average, and at most {:.2f}% in {}",
      100 * errors / static_cast<double>(quantized), 100 * worst.relative_error, worst.name);
  if (!report.copied_files.empty()) say("Copied: {}", fmt::join(report.copied_files, ", "));
  if (!report.omitted_files.empty()) say("Not copied: {}", fmt::join(report.omitted_files, ", "));
}

}  // namespace

void execute(const QuantizeCommand& command, Device device, const Host& host) {
  const ModelReport report = quantize_with_progress(command, device, host);
  print_layers(with_experts_folded(report.layers));
  print_line("");
  print_summary(report);
  say("Wrote {}", command.output.path);
}

}  // namespace garfish::cli
