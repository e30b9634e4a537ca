#include "garfish/checkpoint.hpp"

#include <algorithm>
#include <map>

#include "checkpoint/expert_names.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/stored_model.hpp"
#include "garfish/shard.hpp"
#include "weights/mixture.hpp"
#include "weights/view.hpp"

namespace garfish {

using detail::ImportedExperts;
using detail::ImportedLayer;
using detail::StoredModel;

struct detail::CheckpointState {
  explicit CheckpointState(const Path& path) : model(path) {}

  StoredModel model;
  std::map<std::string, ImportedLayer, std::less<>> layers;
  std::map<std::string, ImportedExperts, std::less<>> experts;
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

void note_parts(InspectedLayer& entry, const ImportedLayer& layer) {
  entry.has_bias = entry.has_bias || layer.bias;
  entry.has_pre_scale = entry.has_pre_scale || layer.pre_scale;
  entry.has_input_order = entry.has_input_order || layer.order_length > 0;
}

void describe(InspectedLayer& entry, const ImportedLayer& layer, const detail::TensorMap& tensors) {
  entry.scheme = layer.scheme;
  entry.outputs = layer.outputs;
  entry.inputs = layer.inputs;
  note_parts(entry, layer);
  for (const auto& [name, tensor] : tensors.under(entry.name)) {
    if (detail::parent_of(name) == entry.name && detail::last_part(name) != "bias")
      entry.stored_bytes += tensor.byte_count();
  }
}

void describe(InspectedLayer& entry, const ImportedExperts& experts) {
  const std::vector<ImportedLayer>& matrices = experts.matrices.front();
  entry.mixture = experts.family.mixture;
  entry.gate = experts.family.gate;
  entry.scheme = matrices.front().scheme;
  entry.down_scheme = matrices.back().scheme;
  entry.outputs = (entry.gate ? 2 : 1) * matrices.back().inputs;
  entry.inputs = matrices.front().inputs;
  for (const ImportedLayer& matrix : matrices) note_parts(entry, matrix);
  entry.stored_bytes = experts.tensors.stored_bytes();
  entry.projections = experts.tensors.projections();
  if (entry.projections.front() != detail::fused_projection) return;
  entry.projections.front() = detail::up_projection;
  entry.projections.emplace(entry.projections.begin(), detail::gate_projection);
}

/// `describe(weight_only)` is tried again weight-only if it is refused, which may still tell the scheme.
template <class Describe>
void inspect_layer(InspectedLayer& entry, bool weight_only, const Describe& describe) {
  entry.unsupported = refusal_of([&] { describe(weight_only); });
  if (!entry.unsupported.empty()) refusal_of([&] { describe(true); });
}

/// Reads a layer, and blames its file for scales or zero points that mean nothing.
Weights read_checked(const ImportedLayer& layer, const detail::LayerTensors& tensors) {
  Weights weights = layer.read();
  try {
    detail::check_group_values(detail::WeightsView(weights));
  } catch (const Error& error) {
    detail::fail(error.code() == ErrorCode::unsupported ? error.code() : ErrorCode::invalid_file,
                 tensors.subject(), ": ", error.what());
  }
  return weights;
}

Expert read_expert(const ImportedExperts& experts, std::int32_t index) {
  detail::check_expert_index(experts.family.mixture, index);
  std::vector<Weights> matrices;
  for (const std::string& projection : experts.tensors.projections()) {
    matrices.push_back(
        read_checked(experts.matrices[index][matrices.size()], experts.tensors.matrix(index, projection)));
  }
  const std::optional<Gate>& gate = experts.family.gate;
  if (gate && matrices.size() == 3) return {gated(matrices[0], matrices[1], *gate), matrices[2]};
  matrices.front().gate = gate;
  return {matrices.front(), matrices.back()};
}

[[noreturn]] void fail_without(const StoredModel& model, std::string_view kind, std::string_view layer,
                               const std::vector<std::string>& names) {
  detail::fail(ErrorCode::invalid_argument, detail::shown(model.folder()), " has no ", kind, " ",
               detail::quoted(layer), names.empty() ? "" : "; its first is " + detail::quoted(names.front()));
}

}  // namespace

Checkpoint Checkpoint::open(const std::filesystem::path& path, const CheckpointOptions& options) {
  auto state = std::make_shared<detail::CheckpointState>(path);
  const StoredModel& model = state->model;
  const std::unique_ptr<detail::Importer> importer = model.importer();
  for (const std::string& name : model.quantized_layers())
    state->layers.emplace(name, model.import_quantized(name, *importer, options.weight_only));
  for (const std::string& name : model.dense_layers()) state->layers.emplace(name, model.import_dense(name));
  for (const std::string& name : model.expert_layers())
    state->experts.emplace(name, model.import_experts(name, importer.get(), options.weight_only));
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
  if (entry == state_->layers.end())
    fail_without(state_->model, "linear layer", layer, layers().empty() ? dense_layers() : layers());
  return read_checked(entry->second, {entry->first, state_->model.tensors()});
}

const std::vector<std::string>& Checkpoint::expert_layers() const {
  return state_->model.expert_layers();
}

ExpertWeights Checkpoint::experts(std::string_view layer) const {
  const auto entry = state_->experts.find(layer);
  if (entry == state_->experts.end())
    fail_without(state_->model, "module of experts", layer, expert_layers());
  const std::shared_ptr<const ImportedExperts> experts(state_, &entry->second);
  return {experts->family.mixture, [experts](std::int32_t index) { return read_expert(*experts, index); }};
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
    inspect_layer(entry, options.weight_only, [&](bool weight_only) {
      describe(entry, model.import_quantized(name, *importer, weight_only), model.tensors());
    });
  }
  for (const std::string& name : model.dense_layers()) {
    InspectedLayer& entry = result.layers.emplace_back(InspectedLayer{name});
    entry.unsupported = refusal_of([&] { describe(entry, model.import_dense(name), model.tensors()); });
  }
  for (const std::string& name : model.expert_layers()) {
    InspectedLayer& entry = result.layers.emplace_back(InspectedLayer{name});
    inspect_layer(entry, options.weight_only, [&](bool weight_only) {
      describe(entry, model.import_experts(name, importer.get(), weight_only));
    });
  }
  return result;
}

}  // namespace garfish
