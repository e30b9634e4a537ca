#include <fmt/ranges.h>

#include <algorithm>

#include "commands.hpp"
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

ModelReport quantize_with_progress(const QuantizeCommand& command, Device device) {
  Progress progress;
  const auto show = [&](std::string_view layer, std::size_t done, std::size_t total) {
    progress.show(layer, done, total);
  };
  const QuantizeModelOptions options{.scheme = scheme_of(command),
                                     .method = command.method,
                                     .include = command.include,
                                     .skip = command.skip,
                                     .device = device,
                                     .if_exists = command.output.if_exists(),
                                     .progress = show};
  announce(device);
  return quantize_model(command.model, command.output.path, options);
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

void execute(const QuantizeCommand& command, Device device) {
  const ModelReport report = quantize_with_progress(command, device);
  print_layers(report.layers);
  print_line("");
  print_summary(report);
  say("Wrote {}", command.output.path);
}

}  // namespace garfish::cli
