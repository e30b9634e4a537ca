#include "checkpoint/stored_model.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/architecture.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

/// Any of these announces a quantized layer, so that the loss of another is noticed. `scales` does not, as
/// AWQ also calls the smoothing of an activation so.
constexpr auto quantized_parts = std::to_array<std::string_view>(
    {"qweight", "qzeros", "g_idx", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv",
     "weight_scale_2", "weight_global_scale"});

constexpr auto key_value_cache_parts =
    std::to_array<std::string_view>({"k_scale", "v_scale", "kv_scale", "k_bias", "v_bias"});

constexpr auto activation_parts =
    std::to_array<std::string_view>({"input_scale", "input_zero_point", "input_global_scale",
                                     "activation_scale", "output_scale", "output_zero_point"});

bool announces_quantized_layer(const StoredTensor& tensor) {
  return std::ranges::count(quantized_parts, last_part(tensor.name)) > 0 ||
         (is_weight_matrix(tensor) && tensor.element_bits() <= 8);
}

Json read_config_if_present(const Path& folder) {
  return is_present(folder / config_file_name) ? read_model_config(folder) : Json();
}

TensorMap read_tensors(const Path& path, const QuantizationConfig& quantization) {
  if (is_safetensors(path) && !is_folder(path)) return read_model_tensors_with(path);
  return read_model_tensors(folder_of_model(path),
                            quantization.producer == "gptq" ? gptq_file_stem(quantization.settings) : "");
}

/// ModelOpt's export folds the pre-scale into the norm before a layer where it can, whatever its config says.
void take_vectors(LayerTensors& tensors, ImportedLayer& layer) {
  const auto optional_row = [&](std::string_view part, std::int64_t size) {
    return tensors.has(part) ? mapped_floats(tensors.take_floats(part, {size}), 1, size) : PartReader();
  };
  layer.bias = optional_row("bias", layer.outputs);
  layer.pre_scale = optional_row("pre_quant_scale", layer.inputs);
}

void take_activations(LayerTensors& tensors, const Importer& importer, ImportedLayer& layer) {
  try {
    const Activations activations = importer.activations(tensors);
    layer.scheme.input_rounding = activations.rounding;
    layer.input_scale = activations.scale;
    layer.check_scheme(tensors);
  } catch (const Error& error) {
    fail(error.code(), error.what(), "; to keep activations in 16 bits, open it weight-only (--weight-only)");
  }
}

}  // namespace

StoredModel::StoredModel(const Path& path)
    : folder_(folder_of_model(path)),
      config_(read_config_if_present(folder_)),
      quantization_(find_quantization(folder_, config_)),
      tensors_(read_tensors(path, quantization_)) {
  std::set<std::string, std::less<>> quantized;
  for (const auto& [name, tensor] : tensors_.entries()) {
    if (announces_quantized_layer(tensor) && !parent_of(name).empty()) quantized.emplace(parent_of(name));
  }
  quantized_layers_.assign(quantized.begin(), quantized.end());
  for (const auto& [name, tensor] : tensors_.entries()) {
    const std::string_view layer = parent_of(name);
    if (is_weight_matrix(tensor) && !is_embedding(layer) && !quantized.contains(layer))
      dense_layers_.emplace_back(layer);
  }
  sort_naturally(quantized_layers_);
  sort_naturally(dense_layers_);
}

std::unique_ptr<Importer> StoredModel::importer() const {
  std::unique_ptr<Importer> importer = producer().empty() ? nullptr : importer_for(folder_, quantization_);
  check_supported_architecture(config_, tensors_);
  if (importer && quantized_layers_.empty())
    fail(ErrorCode::invalid_file, shown(folder_), " has a quantization config but no quantized layer");
  if (!importer && !quantized_layers_.empty()) {
    fail(ErrorCode::invalid_file, shown(folder_ / config_file_name),
         config_.is_present() ? " has no quantization config" : " is missing", ", but the layer ",
         detail::quoted(quantized_layers_.front()), " is quantized");
  }
  return importer;
}

ImportedLayer StoredModel::import_quantized(const std::string& name, const Importer& importer,
                                            bool weight_only) const {
  LayerTensors tensors(name, tensors_);
  ImportedLayer layer = importer.weights(tensors);
  take_vectors(tensors, layer);
  if (weight_only) {
    for (const std::string_view part : activation_parts) tensors.disregard(part);
  } else {
    take_activations(tensors, importer, layer);
  }
  for (const std::string_view part : key_value_cache_parts) tensors.disregard(part);
  tensors.check_all_taken();
  return layer;
}

ImportedLayer StoredModel::import_dense(const std::string& name) const {
  LayerTensors tensors(name, tensors_);
  const StoredTensor& values = tensors.take_matrix("weight");
  // Dense weights and their bias must have one type, and f32 holds both exactly.
  const bool is_mixed = tensors.has("bias") && tensors.take("bias").type != values.type;
  const DType dtype = is_mixed ? DType::f32 : values.float_dtype();
  ImportedLayer layer(tensors, Scheme::parse(garfish::name(dtype)), values.shape[0], values.shape[1]);
  layer.codes = mapped_floats(values, layer.outputs, layer.inputs);
  take_vectors(tensors, layer);
  if (is_mixed) {
    layer.codes = widened(layer.codes);
    layer.bias = widened(layer.bias);
  }
  return layer;
}

}  // namespace garfish::detail
