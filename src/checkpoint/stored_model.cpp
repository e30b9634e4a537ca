#include "checkpoint/stored_model.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/expert_names.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/settings.hpp"
#include "formats/input_rounding.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace {

/// Any of these announces a quantized layer, so that the loss of another is noticed. `scales` does not, as
/// AWQ also calls the smoothing of an activation so.
constexpr auto quantized_parts = std::to_array<std::string_view>(
    {"qweight", "qzeros", "g_idx", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv",
     "weight_scale_2", "weight_global_scale"});

bool announces_quantized_layer(const StoredTensor& tensor) {
  return std::ranges::count(quantized_parts, last_part(tensor.name)) > 0 ||
         (is_weight_matrix(tensor) && tensor.element_bits() <= 8);
}

/// For an expert's matrix, which may be dense in a quantized model.
bool is_quantized(const LayerTensors& tensors) {
  const StoredTensor* values = tensors.find("weight");
  return (values != nullptr && values->element_bits() <= 8) || tensors.has("blocks") ||
         std::ranges::any_of(quantized_parts, [&](std::string_view part) { return tensors.has(part); });
}

Json read_config_if_present(const Path& folder) {
  return is_present(folder / config_file_name) ? read_model_config(folder) : Json();
}

TensorMap read_tensors(const Path& path, const QuantizationConfig& quantization, const UnusedParts& unused) {
  if (is_safetensors(path) && !is_folder(path)) return read_model_tensors_with(path, unused);
  return read_model_tensors(folder_of_model(path), unused,
                            quantization.producer == "gptq" ? gptq_file_stem(quantization.settings) : "");
}

/// Inkling's router also scores its shared experts, but has a bias only for the others. No linear layer does
/// that, so its tensors are left to the model's code.
bool is_router_with_short_bias(const StoredTensor& weight, const TensorMap& tensors) {
  const std::string_view layer = parent_of(weight.name);
  const StoredTensor* bias = tensors.find(concat(layer, ".bias"));
  return is_router(layer) && bias != nullptr && bias->shape.size() == 1 && bias->shape[0] < weight.shape[0];
}

bool is_dense_layer(const StoredTensor& tensor) {
  const std::string_view layer = parent_of(tensor.name);
  return is_weight_matrix(tensor) && tensor.byte_count() > 0 && !is_embedding(layer) && !is_norm(layer);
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
    fail(error.code(), error.what(), weight_only_remedy);
  }
}

ImportedLayer take_quantized(LayerTensors& tensors, const Importer& importer, bool weight_only) {
  ImportedLayer layer = importer.weights(tensors);
  take_vectors(tensors, layer);
  if (!weight_only) take_activations(tensors, importer, layer);
  // Beside a scale that is in use, a zero point would change the result.
  const bool has_input_scale = uses_input_scale(layer.scheme.input_rounding);
  tensors.disregard_if([&](std::string_view name, const Shape& shape) {
    if (has_input_scale && last_part(name) == "input_zero_point") return false;
    return is_leftover_scale(name, shape) || (weight_only && is_activation_scale(name));
  });
  tensors.check_all_taken();
  return layer;
}

ImportedLayer take_dense(LayerTensors& tensors, bool is_transposed = false) {
  const StoredTensor& values = tensors.take_matrix("weight");
  // Dense weights and their bias must have one type, and f32 holds both exactly.
  const bool is_mixed = tensors.has("bias") && tensors.take("bias").type != values.type;
  const DType dtype = is_mixed ? DType::f32 : values.float_dtype();
  ImportedLayer layer(tensors, Scheme::parse(garfish::name(dtype)), values.shape[is_transposed ? 1 : 0],
                      values.shape[is_transposed ? 0 : 1]);
  layer.codes = mapped_floats(values, layer.outputs, layer.inputs);
  if (is_transposed) {
    layer.codes = [&values, stored = values.float_dtype(), outputs = layer.outputs, inputs = layer.inputs] {
      return transposed_copy(values, stored, outputs, inputs);
    };
  }
  take_vectors(tensors, layer);
  if (is_mixed) {
    layer.codes = widened(layer.codes);
    layer.bias = widened(layer.bias);
  }
  return layer;
}

/// Null unless the experts have another format than the producer's other layers.
std::unique_ptr<Importer> importer_for_experts(const Json& config, const QuantizationConfig& quantization) {
  const Json type = quantization.settings.backed_by(config)["expert_dtype"];
  if (quantization.producer != "fp8") return nullptr;
  if (type.choice_or("") == "fp4") return fp4_experts_importer();
  expect_choice(type, "fp8");
  return nullptr;
}

}  // namespace

StoredModel::StoredModel(const Path& path)
    : folder_(folder_of_model(path)),
      config_(read_config_if_present(folder_)),
      quantization_(find_quantization(folder_, config_)),
      unused_(config_),
      tensors_(read_tensors(path, quantization_, unused_)),
      conv1d_(config_, tensors_),
      expert_layers_(find_expert_modules(tensors_)) {
  std::set<std::string, std::less<>> quantized;
  for (const auto& [name, tensor] : tensors_.entries()) {
    if (announces_quantized_layer(tensor) && !parent_of(name).empty() && experts_module_of(name).empty())
      quantized.emplace(parent_of(name));
  }
  quantized_layers_.assign(quantized.begin(), quantized.end());
  for (const auto& [name, tensor] : tensors_.entries()) {
    const std::string_view layer = parent_of(name);
    if (!is_dense_layer(tensor) || quantized.contains(layer) || !experts_module_of(name).empty()) continue;
    if (expert_layers_.empty() || !is_router_with_short_bias(tensor, tensors_))
      dense_layers_.emplace_back(layer);
  }
  sort_naturally(quantized_layers_);
  sort_naturally(dense_layers_);
}

std::unique_ptr<Importer> StoredModel::importer() const {
  std::unique_ptr<Importer> importer = producer().empty() ? nullptr : importer_for(folder_, quantization_);
  // So that an unknown type is refused once, and not for each layer.
  const auto can_skip_experts = [&](const std::string& name) {
    return can_skip(name, ErrorCode::unsupported);
  };
  if (!std::ranges::all_of(expert_layers_, can_skip_experts)) ExpertFamily::of(config_);
  const bool rounds_cache =
      quantization_.settings.first_of({"kv_cache_scheme", "kv_cache_quant_algo"}).is_present();
  if (importer && quantized_layers_.empty() && expert_layers_.empty() && !rounds_cache)
    fail(ErrorCode::invalid_file, shown(folder_), " has a quantization config but no quantized layer");
  return importer;
}

ImportedLayer StoredModel::import_quantized(const std::string& name, const Importer* importer,
                                            bool weight_only) const {
  if (importer == nullptr) fail_without_producer(name);
  LayerTensors tensors(name, tensors_);
  // GPTQ, AWQ and Garfish store a Conv1D as the linear layer that it computes.
  if (conv1d_.has(name) && tensors.has("weight") && (producer() == "modelopt" || producer() == "fp8")) {
    fail(ErrorCode::unsupported, tensors.subject(), " is a Conv1D layer, and nothing tells whether ",
         detail::quoted(producer()), " has transposed its codes");
  }
  return take_quantized(tensors, *importer, weight_only);
}

ImportedLayer StoredModel::import_dense(const std::string& name) const {
  LayerTensors tensors(name, tensors_);
  return take_dense(tensors, conv1d_.has(name));
}

ImportedExperts StoredModel::import_experts(const std::string& name, const Importer* importer,
                                            bool weight_only) const {
  const ExpertFamily family = ExpertFamily::of(config_);
  // compressed-tensors quantizes gate and up apart, and then stacks whatever tensors each has.
  const ExpertTensors stored(name, tensors_, family,
                             producer() == "compressed-tensors" ? FusedMatrices::split : FusedMatrices::kept);
  const std::unique_ptr<Importer> own_importer = importer_for_experts(config_, quantization_);
  return {stored, family, [&](LayerTensors& tensors) {
            if (!is_quantized(tensors)) {
              ImportedLayer layer = take_dense(tensors);
              tensors.disregard_if(is_leftover_scale);
              tensors.check_all_taken();
              return layer;
            }
            if (importer == nullptr) fail_without_producer(tensors.name());
            ImportedLayer layer =
                take_quantized(tensors, own_importer ? *own_importer : *importer, weight_only);
            if (stored.views() != nullptr) check_stackable(tensors, layer.scheme, family);
            return layer;
          }};
}

bool StoredModel::can_skip(const std::string& layer, ErrorCode failure) const {
  if (unused_.has(layer) || unused_.is_of_tied_head(layer, tensors_))
    return failure == ErrorCode::unsupported || failure == ErrorCode::invalid_file;
  const bool is_of_experts = std::ranges::count(expert_layers_, layer) > 0;
  const bool has_other_layers = !quantized_layers_.empty() || (!dense_layers_.empty() && is_of_experts);
  return failure == ErrorCode::unsupported && has_other_layers &&
         std::ranges::all_of(tensors_.under(layer), [&](const auto& entry) {
           // A module of experts may also hold ordinary layers, such as a shared expert.
           if (is_of_experts && experts_module_of(entry.first) != layer) return true;
           return entry.second.element_bits() > 8 && !announces_quantized_layer(entry.second);
         });
}

void StoredModel::check_stackable(const LayerTensors& tensors, const Scheme& scheme,
                                  const ExpertFamily& family) const {
  const bool blocks_mix_halves = family.stack_order == StackOrder::alternating && scheme.group_outputs > 1;
  if (blocks_mix_halves || (has_integer_codes(scheme) && producer() != "compressed-tensors")) {
    fail(ErrorCode::unsupported, tensors.subject(), " is of stacked experts in ", scheme.description(),
         ", which are not supported for this producer and type of model");
  }
}

void StoredModel::fail_without_producer(const std::string& layer) const {
  fail(ErrorCode::invalid_file, shown(folder_ / config_file_name),
       config_.is_present() ? " has no quantization config" : " is missing", ", but the layer ",
       detail::quoted(layer), " is quantized");
}

}  // namespace garfish::detail
