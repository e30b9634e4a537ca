// The input outlines a model's folder.

#include "garfish/checkpoint.hpp"

#include "garfish/error.hpp"
#include "garfish/experts.hpp"
#include "harness.hpp"
#include "model_folder.hpp"

namespace garfish::fuzzing {
namespace {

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
  // A dense projection fixes the type of the activations, which the other one may not take.
  const Scheme& up = first.first.scheme;
  if (up != first.second.scheme && (up.is_dense() || first.second.scheme.is_dense())) return;
  try {
    const Experts packed(weights, up.is_dense() ? up.dtype() : DType::bf16, Device::cpu());
  } catch (const Error& error) {
    expect(false, std::string("experts can be packed: ") + error.what());
  }
}

}  // namespace

void fuzz(std::string_view input) {
  const std::filesystem::path& folder = fresh_folder();
  write_model(read_sections(input), folder);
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
