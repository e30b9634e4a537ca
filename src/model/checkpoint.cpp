#include "garfish/checkpoint.hpp"

#include <algorithm>
#include <map>

#include "checkpoint/model_folder.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/stored_model.hpp"
#include "weights/view.hpp"

namespace garfish {

using detail::ImportedLayer;
using detail::StoredModel;

struct detail::CheckpointState {
  explicit CheckpointState(const Path& path) : model(path) {}

  StoredModel model;
  std::map<std::string, ImportedLayer, std::less<>> layers;
};

namespace {

/// Runs `attempt`, and returns why it was refused as unsupported, or nothing if it was not.
template <class Attempt>
std::string refusal_of(const Attempt& attempt) {
  try {
    attempt();
    return "";
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;
    return error.what();
  }
}

void describe(InspectedLayer& entry, const ImportedLayer& layer, const detail::TensorMap& tensors) {
  entry.scheme = layer.scheme;
  entry.outputs = layer.outputs;
  entry.inputs = layer.inputs;
  entry.has_bias = layer.bias != nullptr;
  entry.has_pre_scale = layer.pre_scale != nullptr;
  entry.has_input_order = layer.input_order != nullptr;
  for (const detail::StoredTensor* tensor : tensors.under(entry.name)) {
    if (detail::parent_of(tensor->name) == entry.name && detail::last_part(tensor->name) != "bias")
      entry.stored_bytes += tensor->byte_count();
  }
}

}  // namespace

Checkpoint Checkpoint::open(const std::filesystem::path& path, const CheckpointOptions& options) {
  auto state = std::make_shared<detail::CheckpointState>(path);
  const StoredModel& model = state->model;
  const std::unique_ptr<detail::Importer> importer = model.importer();
  for (const std::string& name : model.quantized_layers())
    state->layers.emplace(name, model.import_quantized(name, *importer, options.weight_only));
  for (const std::string& name : model.dense_layers()) state->layers.emplace(name, model.import_dense(name));
  return Checkpoint(std::move(state));
}

const std::vector<std::string>& Checkpoint::layers() const {
  return state_->model.quantized_layers();
}

const std::vector<std::string>& Checkpoint::dense_layers() const {
  return state_->model.dense_layers();
}

Weights Checkpoint::weights(std::string_view layer) const {
  const auto entry = state_->layers.find(layer);
  if (entry == state_->layers.end()) {
    const std::vector<std::string>& names = layers().empty() ? dense_layers() : layers();
    detail::fail(ErrorCode::invalid_argument, detail::shown(state_->model.folder()), " has no linear layer ",
                 detail::quoted(layer),
                 names.empty() ? "" : "; its first is " + detail::quoted(names.front()));
  }
  Weights weights = entry->second.read();
  try {
    detail::check_group_values(detail::WeightsView(weights));
  } catch (const Error& error) {
    detail::fail(error.code() == ErrorCode::unsupported ? error.code() : ErrorCode::invalid_file,
                 detail::LayerTensors(entry->first, state_->model.tensors()).subject(), ": ", error.what());
  }
  return weights;
}

ModelConfig Checkpoint::config() const {
  const StoredModel& model = state_->model;
  if (!model.config().is_present())
    detail::fail(ErrorCode::io, detail::shown(model.folder() / detail::config_file_name), " is missing");
  return ModelConfig({state_, &model.config()});
}

TensorFile Checkpoint::tensors() const {
  return TensorFile({state_, &state_->model.tensors()});
}

std::vector<std::filesystem::path> Checkpoint::files() const {
  const StoredModel& model = state_->model;
  std::vector<std::filesystem::path> files = model.tensors().files();
  std::ranges::copy(detail::json_files_of_model(model.folder()), std::back_inserter(files));
  std::ranges::copy(detail::side_files_in(model.folder()), std::back_inserter(files));
  return files;
}

Inspection inspect(const std::filesystem::path& path, const CheckpointOptions& options) {
  const StoredModel model(path);
  Inspection result{model.producer()};
  std::unique_ptr<detail::Importer> importer;
  result.unsupported = refusal_of([&] { importer = model.importer(); });
  if (!result.unsupported.empty()) return result;

  for (const std::string& name : model.quantized_layers()) {
    InspectedLayer& entry = result.layers.emplace_back(InspectedLayer{name});
    const auto attempt = [&](bool weight_only) {
      return refusal_of(
          [&] { describe(entry, model.import_quantized(name, *importer, weight_only), model.tensors()); });
    };
    entry.unsupported = attempt(options.weight_only);
    if (!entry.unsupported.empty()) attempt(true);
  }
  for (const std::string& name : model.dense_layers()) {
    InspectedLayer& entry = result.layers.emplace_back(InspectedLayer{name});
    entry.unsupported = refusal_of([&] { describe(entry, model.import_dense(name), model.tensors()); });
  }
  return result;
}

}  // namespace garfish
