// The input outlines a model's folder. Each section is a file, which lists its tensors if it is safetensors.

#include "garfish/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <fstream>

#include "checkpoint/safetensors_writer.hpp"
#include "garfish/linear.hpp"
#include "harness.hpp"
#include "outline.hpp"

namespace garfish::fuzzing {
namespace {

/// A fixed list, so that no input can write outside the folder.
constexpr auto file_names = std::to_array<std::string_view>(
    {"config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json", "model.safetensors",
     "model.safetensors.index.json", "1.safetensors", "2.safetensors"});

void write_tensors(const std::filesystem::path& path, const std::vector<Array>& arrays) {
  std::vector<detail::TensorHeader> headers;
  headers.reserve(arrays.size());
  for (const Array& array : arrays) headers.push_back({array.name, array.type, array.shape});
  const detail::File file = detail::File::unnamed(path.parent_path(), path);
  detail::SafetensorsWriter writer(file, headers);
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const std::string bytes = arrays[index].bytes(headers[index].element_bits());
    writer.write(arrays[index].name, std::as_bytes(std::span(bytes)));
  }
  file.name_as(path);
}

void expect_valid(const Weights& weights) {
  std::vector<float> values(weights.outputs() * weights.inputs());
  try {
    dequantize(weights, {values.data(), DType::f32, {weights.outputs(), weights.inputs()}});
  } catch (const Error& error) {
    expect(false, std::string("a checkpoint gives valid weights: ") + error.what());
  }
}

void read_layer(const Checkpoint& checkpoint, const InspectedLayer& layer) {
  const Weights weights = checkpoint.weights(layer.name);
  expect(weights.scheme == layer.scheme && weights.outputs() == layer.outputs &&
             weights.inputs() == layer.inputs,
         "a layer is as inspected");
  expect_valid(weights);
}

void read_experts(const Checkpoint& checkpoint, const InspectedLayer& layer) {
  const ExpertWeights weights = checkpoint.experts(layer.name);
  const auto specs_of = [](const Expert& expert) {
    return std::pair(LayerSpec::of(expert.up, DType::bf16), LayerSpec::of(expert.down, DType::bf16));
  };
  const auto first = specs_of(weights.expert(0));
  expect(weights.mixture == layer.mixture && first.first.outputs == layer.outputs &&
             first.first.inputs == layer.inputs && first.first.gate == layer.gate,
         "experts are as inspected");
  for (std::int32_t index = 0; index < weights.mixture.experts; ++index) {
    const Expert expert = weights.expert(index);
    expect(specs_of(expert) == first, "every expert is like the first");
    expect_valid(expert.up);
    expect_valid(expert.down);
  }
}

}  // namespace

void fuzz(std::string_view input) {
  const std::filesystem::path& folder = fresh_folder();
  for (const auto& [name, text] : read_sections(input)) {
    if (std::ranges::count(file_names, name) == 0) continue;
    if (name.ends_with(".safetensors")) {
      write_tensors(folder / name, read_arrays(text));
    } else {
      std::ofstream(folder / name) << text;
    }
  }
  const CheckpointOptions options{.weight_only = input.starts_with("weight-only")};
  const Inspection inspection = inspect(folder, options);
  const Checkpoint checkpoint = Checkpoint::open(folder, options);
  expect(inspection.layers.size() == checkpoint.layers().size() + checkpoint.dense_layers().size() +
                                         checkpoint.expert_layers().size(),
         "the inspection lists every layer");
  expect(inspection.skipped.size() == checkpoint.skipped_layers().size(), "both skip the same layers");
  for (const InspectedLayer& layer : inspection.layers) {
    expect(layer.unsupported.empty(), "what opens is supported");
    (layer.mixture ? read_experts : read_layer)(checkpoint, layer);
  }
}

}  // namespace garfish::fuzzing
