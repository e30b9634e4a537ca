#include "model/model_plan.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "checkpoint/compressed_tensors_export.hpp"
#include "checkpoint/joined_layers.hpp"
#include "checkpoint/layer_choice.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/quantization_plan.hpp"
#include "checkpoint/tensor_views.hpp"
#include "devices/backends.hpp"
#include "formats/input_rounding.hpp"
#include "transforms/quantize_floats.hpp"
#include "weights/view.hpp"

namespace garfish {
namespace detail {
namespace {

StoredModel dense_model(const Path& folder, const QuantizeModelOptions& options) {
  const Json config = read_model_config(folder);
  compressed_tensors::check_exportable(options.scheme);
  for (const auto& [layer, scheme] : options.layer_schemes)
    concerning(concat("layer ", detail::quoted(layer)),
               [&] { compressed_tensors::check_exportable(scheme); });
  if (const std::string producer = find_quantization(folder, config).producer; !producer.empty())
    fail(ErrorCode::unsupported, shown(folder), " is already quantized, with ", detail::quoted(producer));
  return StoredModel(folder);
}

/// From the host to the host, by way of `device`.
Weights quantize_on(Device device, ConstMatrix dense, const Scheme& scheme, QuantizeMethod method,
                    float shared_magnitude) {
  const Buffer memory = device.is_cuda() ? move_to(dense, device, nullptr) : Buffer();
  const Weights weights =
      shared_magnitude > 0 && method != QuantizeMethod::minmax
          ? quantize_floats(dense, scheme, method, GlobalScale::fitted, nullptr, shared_magnitude)
          : quantize(dense, scheme, method);
  return weights.to(Device::cpu());
}

}  // namespace

PlannedModel::PlannedModel(const Path& folder, QuantizeModelOptions given)
    : options(std::move(given)),
      stored(dense_model(folder, options)),
      experts(stored),
      tensors(with_experts_unstacked(stored, experts.known)),
      layers(plan_quantization(choose_layers(stored.config(), tensors, experts.unknown, options), options)) {
  for (std::size_t place = 0; place < layers.size(); ++place) {
    if (layers[place].scheme) places_[layers[place].name] = place;
  }
  for (std::vector<std::size_t>& set : joinable_sets(layers)) {
    std::erase_if(set, [&](std::size_t place) {
      const Scheme scheme = layers[place].scheme.value_or(Scheme());
      return !has_tensor_scale(scheme) && !uses_input_scale(scheme.input_rounding);
    });
    if (set.size() < 2) continue;
    std::vector<std::string>& names = shared_scales.emplace_back();
    for (const std::size_t place : set) {
      names.push_back(layers[place].name);
      sets_[place] = shared_scales.size() - 1;
    }
  }
}

std::size_t PlannedModel::place_of(std::string_view layer) const {
  const auto found = places_.find(layer);
  require(found != places_.end(), "the plan quantizes no layer ", detail::quoted(layer));
  return found->second;
}

const std::vector<std::string>& PlannedModel::sharing_with(std::size_t place) const {
  static const std::vector<std::string> none;
  return sets_.contains(place) ? shared_scales[sets_.at(place)] : none;
}

Tensor PlannedModel::dense(std::size_t place) const {
  const StoredTensor& tensor = tensors.at(layers[place].tensor);
  return (layers[place].is_transposed ? transposed(tensor) : tensor).map_floats();
}

Weights PlannedModel::quantize(std::size_t place) const {
  const LayerReport& layer = layers[place];
  const float magnitude = shared_magnitude(place);
  const Tensor values = dense(place);
  return concerning(concat("layer ", detail::quoted(layer.name)), [&] {
    Weights weights = quantize_on(options.device, values.matrix, layer.scheme.value_or(Scheme()),
                                  options.method, magnitude);
    if (uses_input_scale(weights.scheme.input_rounding)) weights.input_scale = 0;
    return weights;
  });
}

float PlannedModel::shared_magnitude(std::size_t place) const {
  if (!sets_.contains(place) || !has_tensor_scale(layers[place].scheme.value_or(Scheme()))) return 0;
  const std::scoped_lock lock(mutex_);
  if (const auto known = magnitudes_.find(sets_.at(place)); known != magnitudes_.end()) return known->second;
  float largest = 0;
  for (const std::string& layer : sharing_with(place)) {
    const float own = largest_magnitude(dense(place_of(layer)).matrix, nullptr);
    if (std::isfinite(own)) largest = std::max(largest, own);  // Quantizing that layer reports any other.
  }
  return magnitudes_[sets_.at(place)] = largest;
}

}  // namespace detail

ModelPlan::ModelPlan(const std::filesystem::path& model_folder, const QuantizeModelOptions& options)
    : model_(std::make_shared<const detail::PlannedModel>(model_folder, options)) {}

const std::vector<LayerReport>& ModelPlan::layers() const {
  return model_->layers;
}

const std::vector<std::vector<std::string>>& ModelPlan::shared_scales() const {
  return model_->shared_scales;
}

Weights ModelPlan::quantize(std::string_view layer) const {
  return model_->quantize(model_->place_of(layer));
}

}  // namespace garfish
