#include "workloads.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>

#include "garfish/checkpoint.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

struct Shape {
  std::int64_t outputs;
  std::int64_t inputs;
};

/// The four linear layers of one block, with q, k and v fused, and gate and up.
struct Model {
  std::string_view name;
  std::array<Shape, 4> layers;
  bool has_bias = false;
};

constexpr std::array models{
    Model{"llama3-8b", {{{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}}}},
    Model{"llama3-70b", {{{10240, 8192}, {8192, 8192}, {57344, 8192}, {8192, 28672}}}},
    Model{"llama3-70b-tp8", {{{1280, 8192}, {8192, 1024}, {7168, 8192}, {8192, 3584}}}},
    Model{"qwen2.5-7b", {{{4608, 3584}, {3584, 3584}, {37888, 3584}, {3584, 18944}}}},
    Model{"gemma2-9b", {{{8192, 3584}, {3584, 4096}, {28672, 3584}, {3584, 14336}}}},
    Model{"bert-base", {{{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}}}, true},
    Model{"bert-large", {{{3072, 1024}, {1024, 1024}, {4096, 1024}, {1024, 4096}}}, true}};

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

Workload random_layer(Shape shape, bool has_bias, const WorkloadChoice& choice) {
  LayerSpec spec = as_chosen(
      {.scheme = {}, .outputs = shape.outputs, .inputs = shape.inputs, .has_bias = has_bias}, choice);
  if (bit_width(spec.scale_dtype) > 8) spec.scale_dtype = spec.activation_dtype;
  return {spec};
}

void add_once(std::vector<Workload>& workloads, const Workload& workload) {
  if (const auto same = std::ranges::find(workloads, workload.spec, &Workload::spec);
      same != workloads.end()) {
    ++same->count;
  } else {
    workloads.push_back(workload);
  }
}

/// A scheme in the arguments keeps only the shapes of the quantized layers.
void add_checkpoint(std::vector<Workload>& workloads, const Checkpoint& checkpoint,
                    const WorkloadChoice& choice, DenseLayers dense_layers) {
  for (const std::string& layer : checkpoint.layers()) {
    const Weights weights = checkpoint.weights(layer);
    const LayerSpec spec = as_chosen(LayerSpec::of(weights, usual_dtype(weights)), choice);
    const bool is_as_stored = spec == LayerSpec::of(weights, spec.activation_dtype);
    add_once(workloads, {spec, 1, is_as_stored ? std::optional(weights) : std::nullopt});
  }
  if (dense_layers == DenseLayers::left_out) return;
  for (const std::string& layer : checkpoint.dense_layers()) {
    const Weights weights = checkpoint.weights(layer);
    add_once(workloads, {LayerSpec::of(weights, usual_dtype(weights))});
  }
}

void add_model(std::vector<Workload>& workloads, const std::string& name, const WorkloadChoice& choice,
               DenseLayers dense_layers) {
  if (const auto* model = std::ranges::find(models, name, &Model::name); model != models.end()) {
    for (const Shape shape : model->layers) workloads.push_back(random_layer(shape, model->has_bias, choice));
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

std::vector<std::string_view> model_names() {
  std::vector<std::string_view> names(models.size());
  std::ranges::transform(models, names.begin(), &Model::name);
  return names;
}

std::vector<Workload> list_workloads(const WorkloadChoice& choice, DenseLayers dense_layers) {
  std::vector<Workload> workloads;
  if (choice.model || choice.shapes.empty())
    add_model(workloads, choice.model.value_or(std::string(models.front().name)), choice, dense_layers);
  for (const std::string& shape : choice.shapes)
    workloads.push_back(random_layer(parse_shape(shape), false, choice));
  return workloads;
}

}  // namespace garfish::cli
