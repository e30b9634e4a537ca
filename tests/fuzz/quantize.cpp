// The input outlines a dense model's folder, and in a section "options" how to quantize it. Each line there
// is "scheme NAME", "include PATTERN" or "skip PATTERN".

#include <sstream>

#include "checkpoint/expert_names.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/error.hpp"
#include "garfish/model.hpp"
#include "harness.hpp"
#include "model_folder.hpp"

namespace garfish::fuzzing {
namespace {

QuantizeModelOptions read_options(const std::vector<Section>& sections) {
  QuantizeModelOptions options;
  for (const auto& [title, text] : sections) {
    if (title != "options") continue;
    std::istringstream lines(text);
    for (std::string key, value; lines >> key >> std::ws && std::getline(lines, value);) {
      if (key == "scheme") options.scheme = Scheme::parse(value);
      if (key == "include") options.include.push_back(value);
      if (key == "skip") options.skip.push_back(value);
    }
  }
  options.method = QuantizeMethod::absmax;  // The quickest.
  options.scheme.zero_kind = ZeroKind::symmetric;
  return options;
}

}  // namespace

void fuzz(std::string_view input) {
  const std::vector<Section> sections = read_sections(input);
  const std::filesystem::path& folder = fresh_folder();
  write_model(sections, folder / "dense");
  const QuantizeModelOptions options = read_options(sections);
  Checkpoint::open(folder / "dense");  // What is copied is no better than it was.
  const ModelReport report = quantize_model(folder / "dense", folder / "quantized", options);
  try {
    const Checkpoint checkpoint = Checkpoint::open(folder / "quantized");
    for (const LayerReport& layer : report.layers) {
      if (!layer.scheme || !detail::experts_module_of(layer.name).empty()) continue;
      const Scheme scheme = checkpoint.weights(layer.name).scheme;
      // One group for a whole row comes back without its size.
      expect(scheme.name() == layer.scheme->name() &&
                 scheme.group_count(layer.inputs) == layer.scheme->group_count(layer.inputs),
             layer.name + " is as in the report, and not " + scheme.description());
    }
    for (const std::string& name : checkpoint.expert_layers()) {
      const ExpertWeights experts = checkpoint.experts(name);
      for (std::int32_t index = 0; index < experts.mixture.experts; ++index) experts.expert(index);
    }
  } catch (const Error& error) {
    expect(false, std::string("what was written can be read: ") + error.what());
  }
}

}  // namespace garfish::fuzzing
