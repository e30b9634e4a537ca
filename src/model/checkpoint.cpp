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
  std::map<std::string, Error, std::less<>> reasons_for_skipping;
  // The model's lists, without the skipped layers.
  std::vector<std::string> quantized_names;
  std::vector<std::string> dense_names;
  std::vector<std::string> expert_names;
  std::vector<std::string> skipped_names;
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

ImportedLayer import_quantized(const StoredModel& model, const std::string& name,
                               const detail::Importer* importer, const CheckpointOptions& options) {
  ImportedLayer layer = model.import_quantized(name, importer, options.weight_only);
  Scheme& scheme = layer.scheme;
  if (options.fast_w4a8 && scheme.weight_type == WeightType::int4 &&
      scheme.input_rounding != InputRounding::none)
    scheme.weight_type = WeightType::int4_fast;
  return layer;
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

/// Adds a layer to one of the lists. `describe(entry, weight_only)` is tried again weight-only if it is
/// refused, which may still tell the scheme.
template <class Describe>
void inspect_layer(Inspection& result, const StoredModel& model, const std::string& name, bool weight_only,
                   const Describe& describe) {
  InspectedLayer entry{name};
  try {
    describe(entry, weight_only);
  } catch (const Error& error) {
    entry.unsupported = error.what();
    if (model.can_skip(name, error.code())) {
      result.skipped.push_back(entry);
      return;
    }
    if (error.code() != ErrorCode::unsupported) throw;
    refusal_of([&] { describe(entry, true); });
  }
  result.layers.push_back(entry);
}

/// Calls `import` for each name, and returns those that are not skipped.
template <class Import>
std::vector<std::string> import_each(detail::CheckpointState& state, const std::vector<std::string>& names,
                                     const Import& import) {
  std::vector<std::string> imported;
  for (const std::string& name : names) {
    try {
      import(name);
      imported.push_back(name);
    } catch (const Error& error) {
      if (!state.model.can_skip(name, error.code())) throw;
      state.reasons_for_skipping.emplace(name, error);
      state.skipped_names.push_back(name);
    }
  }
  return imported;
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

[[noreturn]] void fail_without(const detail::CheckpointState& state, std::string_view kind,
                               std::string_view layer, const std::vector<std::string>& names) {
  if (const auto skipped = state.reasons_for_skipping.find(layer);
      skipped != state.reasons_for_skipping.end())
    detail::fail(skipped->second.code(), skipped->second.what());
  detail::fail(ErrorCode::invalid_argument, detail::shown(state.model.folder()), " has no ", kind, " ",
               detail::quoted(layer), names.empty() ? "" : "; its first is " + detail::quoted(names.front()));
}

}  // namespace

Checkpoint Checkpoint::open(const std::filesystem::path& path, const CheckpointOptions& options) {
  auto state = std::make_shared<detail::CheckpointState>(path);
  const StoredModel& model = state->model;
  const std::unique_ptr<detail::Importer> importer = model.importer();
  state->quantized_names = import_each(*state, model.quantized_layers(), [&](const std::string& name) {
    state->layers.emplace(name, import_quantized(model, name, importer.get(), options));
  });
  state->dense_names = import_each(*state, model.dense_layers(), [&](const std::string& name) {
    state->layers.emplace(name, model.import_dense(name));
  });
  state->expert_names = import_each(*state, model.expert_layers(), [&](const std::string& name) {
    state->experts.emplace(name, model.import_experts(name, importer.get(), options.weight_only));
  });
  detail::sort_naturally(state->skipped_names);
  return Checkpoint(std::move(state));
}

const std::vector<std::string>& Checkpoint::layers() const {
  return state_->quantized_names;
}

const std::vector<std::string>& Checkpoint::dense_layers() const {
  return state_->dense_names;
}

Weights Checkpoint::weights(std::string_view layer) const {
  const auto entry = state_->layers.find(layer);
  if (entry == state_->layers.end())
    fail_without(*state_, "linear layer", layer, layers().empty() ? dense_layers() : layers());
  return read_checked(entry->second, {entry->first, state_->model.tensors()});
}

const std::vector<std::string>& Checkpoint::expert_layers() const {
  return state_->expert_names;
}

ExpertWeights Checkpoint::experts(std::string_view layer) const {
  const auto entry = state_->experts.find(layer);
  if (entry == state_->experts.end()) fail_without(*state_, "module of experts", layer, expert_layers());
  const std::shared_ptr<const ImportedExperts> experts(state_, &entry->second);
  return {experts->family.mixture, [experts](std::int32_t index) { return read_expert(*experts, index); }};
}

const std::vector<std::string>& Checkpoint::skipped_layers() const {
  return state_->skipped_names;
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

  const auto inspect_each = [&](const std::vector<std::string>& names, const auto& describe_layer) {
    for (const std::string& name : names)
      inspect_layer(result, model, name, options.weight_only, describe_layer);
  };
  inspect_each(model.quantized_layers(), [&](InspectedLayer& entry, bool weight_only) {
    describe(entry, import_quantized(model, entry.name, importer.get(), {weight_only, options.fast_w4a8}),
             model.tensors());
  });
  inspect_each(model.dense_layers(), [&](InspectedLayer& entry, bool /*weight_only*/) {
    describe(entry, model.import_dense(entry.name), model.tensors());
  });
  inspect_each(model.expert_layers(), [&](InspectedLayer& entry, bool weight_only) {
    describe(entry, model.import_experts(entry.name, importer.get(), weight_only));
  });
  return result;
}

}  // namespace garfish
