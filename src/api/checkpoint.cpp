#include "garfish/checkpoint.hpp"

#include <algorithm>

#include "checkpoint/architecture.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/producers.hpp"
#include "weights/view.hpp"

namespace garfish {
namespace detail {

struct CheckpointState {
  CheckpointState(const Path& path, const Quantization& quantization)
      : folder(path),
        tensors(read_model_tensors(
            path, quantization.producer == "gptq" ? gptq_file_stem(quantization.settings) : "")) {}

  Path folder;
  TensorMap tensors;
  ImportedLayers imported;
  std::vector<std::string> layers;
  std::vector<std::string> dense_layers;
};

namespace {

std::vector<std::string> find_dense_layers(const TensorMap& tensors) {
  std::vector<std::string> layers;
  for (const auto& [name, tensor] : tensors.entries()) {
    const std::string layer(parent_of(name));
    if (!is_weight_matrix(tensor) || is_embedding(layer)) continue;
    const StoredTensor* bias = tensors.find(layer + ".bias");
    if (bias != nullptr && bias->shape != Shape{tensor.shape[0]}) {
      bias->reject(ErrorCode::invalid_file, concat("does not fit a weight of ", to_string(tensor.shape)));
    }
    layers.push_back(layer);
  }
  sort_naturally(layers);
  return layers;
}

}  // namespace
}  // namespace detail

Checkpoint Checkpoint::open(const std::filesystem::path& folder) {
  const detail::Json config = detail::read_model_config(folder);
  const detail::Quantization quantization = detail::find_quantization(folder, config);
  const detail::Importer importer = detail::importer_for(folder, quantization.producer);
  auto state = std::make_shared<detail::CheckpointState>(folder, quantization);
  detail::check_supported_architecture(config, state->tensors);
  state->imported = importer(quantization.settings, state->tensors);
  if (state->imported.empty()) {
    detail::fail(ErrorCode::invalid_file, detail::shown(folder),
                 " has a quantization config but no quantized layer");
  }
  for (const auto& [name, reader] : state->imported) state->layers.push_back(name);
  detail::sort_naturally(state->layers);
  state->dense_layers = detail::find_dense_layers(state->tensors);
  return Checkpoint(std::move(state));
}

const std::vector<std::string>& Checkpoint::layers() const {
  return state_->layers;
}

Weights Checkpoint::weights(std::string_view layer) const {
  const auto entry = state_->imported.find(layer);
  if (entry == state_->imported.end()) {
    detail::require(std::ranges::count(dense_layers(), layer) == 0, "layer ", detail::quoted(layer), " of ",
                    detail::shown(state_->folder), " is dense, not quantized");
    detail::fail(ErrorCode::invalid_argument, detail::shown(state_->folder), " has no linear layer ",
                 detail::quoted(layer), "; its first is ", detail::quoted(layers().front()));
  }
  Weights weights = entry->second();
  try {
    detail::check_group_values(detail::WeightsView(weights));
  } catch (const Error& error) {
    detail::fail(ErrorCode::invalid_file, detail::shown(state_->folder), ": layer ", detail::quoted(layer),
                 ": ", error.what());
  }
  return weights;
}

const std::vector<std::string>& Checkpoint::dense_layers() const {
  return state_->dense_layers;
}

TensorFile Checkpoint::tensors() const {
  return TensorFile({state_, &state_->tensors});
}

}  // namespace garfish
