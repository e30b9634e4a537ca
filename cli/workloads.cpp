#include "workloads.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>

#include "garfish/checkpoint.hpp"
#include "models.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

/// The routed experts of one block.
struct ExpertsModel {
  std::string_view name;
  Mixture mixture;
  std::int64_t hidden_size;
  std::int64_t intermediate_size;
  Gate gate = {};
  bool has_bias = false;
  Scheme scheme = {};
};

constexpr std::array experts_models{ExpertsModel{"qwen3-30b-a3b", {128, 8}, 2048, 768},
                                    ExpertsModel{"gpt-oss-120b",
                                                 {128, 4},
                                                 2880,
                                                 2880,
                                                 {.limit = 7, .slope = 1.702F, .up_offset = 1},
                                                 true,
                                                 {WeightType::mxfp4, 32}},
                                    ExpertsModel{"mixtral-8x7b", {8, 2}, 4096, 14336},
                                    ExpertsModel{"deepseek-v3-tp8", {256, 8}, 7168, 256}};

/// Gives `spec` the scales that weights of another scheme usually have.
void fit_scales(LayerSpec& spec, const Scheme& scheme) {
  spec.scale_dtype =
      scheme.scale_dtype(bit_width(spec.scale_dtype) == 8 ? spec.activation_dtype : spec.scale_dtype);
  if (scheme.weight_type == WeightType::nvfp4) spec.has_channel_scale = true;
  if (scheme.is_dense()) {
    spec.has_channel_scale = false;
    spec.order_length = 0;
  }
}

/// `spec`, with the scheme, the activations and the parts that the arguments ask for.
LayerSpec as_chosen(LayerSpec spec, const WorkloadChoice& choice) {
  const Scheme scheme = choice.scheme.applied_to(spec.scheme);
  spec.activation_dtype = choice.dtype.value_or(scheme.is_dense() ? scheme.dtype() : spec.activation_dtype);
  if (scheme.weight_type != spec.scheme.weight_type) fit_scales(spec, scheme);
  spec.scheme = scheme;
  spec.has_bias = spec.has_bias || choice.has_bias;
  if (choice.has_pre_scale && !spec.has_pre_scale) {
    spec.has_pre_scale = true;
    spec.pre_scale_dtype = spec.activation_dtype;
  }
  if (choice.has_input_order) spec.order_length = std::max(spec.order_length, spec.inputs);
  static_cast<void>(spec.packed_size());  // Refuses a bad one before any work is done.
  return spec;
}

ExpertsSpec as_chosen(const ExpertsSpec& spec, const WorkloadChoice& choice) {
  return {spec.mixture, as_chosen(spec.up, choice), as_chosen(spec.down, choice)};
}

LayerSpec random_layer(Shape shape, bool has_bias, const WorkloadChoice& choice, const Scheme& usual = {}) {
  LayerSpec spec = as_chosen({.scheme = usual,
                              .outputs = shape.outputs,
                              .inputs = shape.inputs,
                              .scale_dtype = usual.scale_dtype(DType::bf16),
                              .has_bias = has_bias},
                             choice);
  if (bit_width(spec.scale_dtype) > 8) spec.scale_dtype = spec.activation_dtype;
  return spec;
}

ExpertsSpec random_experts(const ExpertsModel& model, const WorkloadChoice& choice) {
  const auto projection = [&](Shape shape) {
    return random_layer(shape, model.has_bias, choice, model.scheme);
  };
  ExpertsSpec spec{model.mixture, projection({2 * model.intermediate_size, model.hidden_size}),
                   projection({model.hidden_size, model.intermediate_size})};
  spec.up.gate = model.gate;
  return spec;
}

template <class Kind>
void add_once(std::vector<Kind>& workloads, const Kind& workload) {
  if (const auto same = std::ranges::find(workloads, workload.spec, &Kind::spec); same != workloads.end()) {
    ++same->count;
  } else {
    workloads.push_back(workload);
  }
}

/// A scheme in the arguments keeps only the layer's shapes.
template <class Kind, class LayerWeights>
void add_stored(std::vector<Kind>& workloads, const LayerWeights& weights, DType usual,
                const WorkloadChoice& choice) {
  using Spec = decltype(Kind::spec);
  Kind workload{as_chosen(Spec::of(weights, usual), choice)};
  if (workload.spec == Spec::of(weights, workload.activation_dtype())) workload.stored = weights;
  add_once(workloads, workload);
}

void add_checkpoint(Workloads& workloads, const Checkpoint& checkpoint, const WorkloadChoice& choice,
                    DenseLayers dense_layers) {
  for (const std::string& layer : checkpoint.layers()) {
    const Weights weights = checkpoint.weights(layer);
    add_stored(workloads.linear, weights, usual_dtype(weights), choice);
  }
  for (const std::string& layer : checkpoint.expert_layers()) {
    const ExpertWeights weights = checkpoint.experts(layer);
    add_stored(workloads.experts, weights, usual_dtype(weights.expert(0)), choice);
  }
  if (dense_layers == DenseLayers::left_out) return;
  for (const std::string& layer : checkpoint.dense_layers()) {
    const Weights weights = checkpoint.weights(layer);
    add_once(workloads.linear, {LayerSpec::of(weights, usual_dtype(weights))});
  }
}

void add_model(Workloads& workloads, const std::string& name, const WorkloadChoice& choice,
               DenseLayers dense_layers) {
  const auto* mixture = std::ranges::find(experts_models, name, &ExpertsModel::name);
  if (const auto* model = std::ranges::find(models, name, &Model::name); model != models.end()) {
    for (const Shape shape : model->layers)
      workloads.linear.push_back({random_layer(shape, model->has_bias, choice)});
  } else if (mixture != experts_models.end()) {
    workloads.experts.emplace_back().spec = random_experts(*mixture, choice);
  } else if (std::error_code ignored; std::filesystem::exists(name, ignored)) {
    add_checkpoint(workloads, CheckpointChoice{name, choice.checkpoint_options}.open(), choice, dense_layers);
  } else {
    throw UsageError(fmt::format("the model is '{}' but must be {} or a checkpoint's folder", name,
                                 fmt::join(model_names(), ", ")));
  }
}

Shape parse_shape(std::string_view shape) {
  const auto dimension = [shape](std::string_view text) {
    constexpr std::int64_t greatest = 1 << 24;
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error == std::errc{} && end == text.end() && value >= 1 && value <= greatest) return value;
    throw UsageError(fmt::format("--shape is '{}' but must be NxK, each from 1 to {}", shape, greatest));
  };
  const std::size_t cross = shape.find_first_of("xX");
  return {dimension(shape.substr(0, cross)),
          dimension(cross == std::string_view::npos ? "" : shape.substr(cross + 1))};
}

}  // namespace

std::string Workload::shape() const {
  return fmt::format("{} x {}", spec.outputs, spec.inputs);
}

std::string ExpertsWorkload::shape() const {
  return describe_shape(spec);
}

std::string ExpertsWorkload::scheme() const {
  return describe_schemes(spec.up.scheme, spec.down.scheme);
}

std::vector<std::string_view> model_names() {
  std::vector<std::string_view> names(models.size());
  std::ranges::transform(models, names.begin(), &Model::name);
  std::ranges::transform(experts_models, std::back_inserter(names), &ExpertsModel::name);
  return names;
}

Workloads list_workloads(const WorkloadChoice& choice, DenseLayers dense_layers) {
  Workloads workloads;
  if (choice.model || choice.shapes.empty())
    add_model(workloads, choice.model.value_or(std::string(models.front().name)), choice, dense_layers);
  for (const std::string& shape : choice.shapes)
    workloads.linear.push_back({random_layer(parse_shape(shape), false, choice)});
  return workloads;
}

}  // namespace garfish::cli
