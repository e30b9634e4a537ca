#pragma once

// The C interface's plain values, to and from their C++ counterparts. Enumerators have the same numbers in
// both languages, and the C++ interface refuses those it does not know.

#include <exception>

#include "core/errors.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/experts.hpp"
#include "garfish/garfish.h"
#include "garfish/linear.hpp"
#include "garfish/router.hpp"
#include "garfish/tuning.hpp"

struct garfish_cache {
  garfish::TuningCache value;
};

namespace garfish::detail {

inline std::span<std::byte> bytes(void* data, size_t size) {
  return {static_cast<std::byte*>(data), size};
}

inline std::span<const std::byte> bytes(const void* data, size_t size) {
  return {static_cast<const std::byte*>(data), size};
}

inline Device from_c(garfish_device device) {
  if (device.type == GARFISH_DEVICE_CUDA) return Device::cuda(device.index);
  require(device.type == GARFISH_DEVICE_CPU, "unknown device type ", device.type);
  return Device::cpu();
}

inline garfish_device to_c(Device device) {
  if (device.is_cuda()) return {.type = GARFISH_DEVICE_CUDA, .index = device.index()};
  return {.type = GARFISH_DEVICE_CPU, .index = 0};
}

inline Matrix from_c(const garfish_matrix& matrix) {
  Matrix view;
  view.data = matrix.data;
  view.dtype = DType{matrix.dtype};
  view.device = from_c(matrix.device);
  view.rows = matrix.rows;
  view.columns = matrix.columns;
  view.row_stride = matrix.row_stride;
  view.column_stride = matrix.column_stride;
  return view;
}

inline garfish_matrix to_c(const ConstMatrix& matrix) {
  return {.data = const_cast<void*>(matrix.data),
          .dtype = static_cast<garfish_dtype>(matrix.dtype),
          .device = to_c(matrix.device),
          .rows = matrix.rows,
          .columns = matrix.columns,
          .row_stride = matrix.row_stride,
          .column_stride = matrix.column_stride};
}

inline Scheme from_c(const garfish_scheme& scheme) {
  std::int32_t group_outputs = scheme.group_outputs == 0 ? 1 : scheme.group_outputs;
  if (group_outputs == GARFISH_GROUP_ALL_OUTPUTS) group_outputs = Scheme::all_outputs;
  return {.weight_type = WeightType{scheme.weight_type},
          .group_size = scheme.group_size,
          .zero_kind = ZeroKind{scheme.zero_kind},
          .input_rounding = InputRounding{scheme.input_rounding},
          .group_outputs = group_outputs};
}

inline garfish_scheme to_c(const Scheme& scheme) {
  return {.weight_type = static_cast<std::int32_t>(scheme.weight_type),
          .group_size = scheme.group_size,
          .zero_kind = static_cast<std::int32_t>(scheme.zero_kind),
          .input_rounding = static_cast<std::int32_t>(scheme.input_rounding),
          .group_outputs =
              scheme.group_outputs == Scheme::all_outputs ? GARFISH_GROUP_ALL_OUTPUTS : scheme.group_outputs};
}

inline Gate from_c(const garfish_gate& gate) {
  return {.activation = Activation{gate.activation},
          .limit = gate.limit == 0 ? Gate().limit : gate.limit,
          .slope = gate.slope == 0 ? 1 : gate.slope,
          .up_offset = gate.up_offset};
}

inline std::optional<Gate> from_c(bool has_gate, const garfish_gate& gate) {
  require(has_gate || gate.activation == GARFISH_ACTIVATION_NONE, "a gate is set, but has_gate is not");
  return has_gate ? std::optional(from_c(gate)) : std::nullopt;
}

inline garfish_gate to_c(const std::optional<Gate>& gate) {
  if (!gate) return {};
  return {static_cast<garfish_activation>(gate->activation), gate->limit, gate->slope, gate->up_offset};
}

inline Matrix from_c(const garfish_matrix* matrix) {
  return matrix != nullptr ? from_c(*matrix) : Matrix();
}

inline RmsNorm from_c(const garfish_norm* norm) {
  if (norm == nullptr) return {};
  require(norm->weight.data != nullptr, "a norm's weight is null");
  return {from_c(norm->weight), norm->epsilon, norm->weight_offset};
}

inline Weights from_c(const garfish_weights_parts& parts) {
  return {.scheme = from_c(parts.scheme),
          .codes = from_c(parts.codes),
          .scales = from_c(parts.scales),
          .zeros = from_c(parts.zeros),
          .pre_scale = from_c(parts.pre_scale),
          .bias = from_c(parts.bias),
          .channel_scale = from_c(parts.channel_scale),
          .input_order = from_c(parts.input_order),
          .input_scale = parts.input_scale,
          .owners = {},
          .gate = from_c(parts.has_gate, parts.gate)};
}

inline garfish_weights_parts to_c(const Weights& weights) {
  return {.scheme = to_c(weights.scheme),
          .codes = to_c(weights.codes),
          .scales = to_c(weights.scales),
          .zeros = to_c(weights.zeros),
          .pre_scale = to_c(weights.pre_scale),
          .bias = to_c(weights.bias),
          .channel_scale = to_c(weights.channel_scale),
          .input_order = to_c(weights.input_order),
          .input_scale = weights.input_scale,
          .has_gate = weights.gate.has_value(),
          .gate = to_c(weights.gate)};
}

inline CheckpointOptions from_c(const garfish_checkpoint_options* options) {
  if (options == nullptr) return {};
  return {.weight_only = options->weight_only, .fast_w4a8 = options->fast_w4a8};
}

inline LayerSpec from_c(const garfish_layer_spec& spec) {
  return {.scheme = from_c(spec.scheme),
          .outputs = spec.outputs,
          .inputs = spec.inputs,
          .activation_dtype = DType{spec.activation_dtype},
          .scale_dtype = DType{spec.scale_dtype},
          .has_pre_scale = spec.has_pre_scale,
          .has_bias = spec.has_bias,
          .has_channel_scale = spec.has_channel_scale,
          .pre_scale_dtype = DType{spec.pre_scale_dtype},
          .order_length = spec.order_length,
          .gate = from_c(spec.has_gate, spec.gate)};
}

inline garfish_layer_spec to_c(const LayerSpec& spec) {
  return {.scheme = to_c(spec.scheme),
          .outputs = spec.outputs,
          .inputs = spec.inputs,
          .activation_dtype = static_cast<garfish_dtype>(spec.activation_dtype),
          .scale_dtype = static_cast<garfish_dtype>(spec.scale_dtype),
          .has_pre_scale = spec.has_pre_scale,
          .has_bias = spec.has_bias,
          .has_channel_scale = spec.has_channel_scale,
          .pre_scale_dtype = static_cast<garfish_dtype>(spec.pre_scale_dtype),
          .order_length = spec.order_length,
          .has_gate = spec.gate.has_value(),
          .gate = to_c(spec.gate)};
}

inline TuningCache from_c(const garfish_cache* cache) {
  return cache != nullptr ? cache->value : TuningCache();
}

inline LinearOptions from_c(const garfish_linear_options* options) {
  if (options == nullptr) return {};
  LinearOptions result{.dependent_launch = !options->no_dependent_launch,
                       .portable = options->portable,
                       .batch_invariant = options->batch_invariant,
                       .cache = from_c(options->cache)};
  if (options->cublas_workspace_size != 0) result.cublas_workspace_size = options->cublas_workspace_size;
  return result;
}

/// What a C progress callback throws by returning false.
struct TuningStopped : std::exception {};

inline TuneOptions from_c(const garfish_tune_options* options) {
  if (options == nullptr) return {};
  TuneOptions result{.retune = options->retune};
  if (options->max_tokens != 0) result.max_tokens = options->max_tokens;
  if (options->budget_seconds != 0) result.budget_seconds = options->budget_seconds;
  require(options->tokens != nullptr || options->token_count == 0, "garfish_tune_options::tokens is null");
  result.tokens.assign(options->tokens, options->tokens + options->token_count);
  if (options->progress != nullptr) {
    result.progress = [options](std::int64_t tokens, std::size_t done, std::size_t total) {
      if (!options->progress(tokens, done, total, options->context)) throw TuningStopped();
    };
  }
  return result;
}

inline ForwardOptions from_c(const garfish_forward_options* options) {
  if (options == nullptr) return {};
  require(options->has_alpha || options->alpha == 0,
          "garfish_forward_options::alpha is set, but has_alpha is not");
  return {.alpha = options->has_alpha ? options->alpha : 1,
          .device_alpha = options->device_alpha,
          .input_scales = from_c(options->input_scales),
          .swizzled_scales = options->swizzled_scales,
          .norm = from_c(options->norm),
          .input_residual = from_c(options->input_residual),
          .input_sum = from_c(options->input_sum),
          .activation = Activation{options->activation},
          .ungated = options->ungated,
          .residual = from_c(options->residual),
          .next_norm = from_c(options->next_norm),
          .normed = from_c(options->normed)};
}

inline Mixture from_c(const garfish_mixture& mixture) {
  return {.experts = mixture.experts,
          .top_k = mixture.top_k,
          .activation = Activation{mixture.activation},
          .weights_on_input = mixture.weights_on_input,
          .first_expert = mixture.first_expert,
          .all_experts = mixture.all_experts};
}

inline garfish_mixture to_c(const Mixture& mixture) {
  const auto& [experts, top_k, activation, weights_on_input, first_expert, all_experts] = mixture;
  return {experts,          top_k,        static_cast<garfish_activation>(activation),
          weights_on_input, first_expert, all_experts};
}

inline ExpertsSpec from_c(const garfish_experts_spec& spec) {
  return {from_c(spec.mixture), from_c(spec.up), from_c(spec.down)};
}

inline garfish_experts_spec to_c(const ExpertsSpec& spec) {
  return {to_c(spec.mixture), to_c(spec.up), to_c(spec.down)};
}

inline Routing from_c(const garfish_routing& routing) {
  return {from_c(routing.ids), from_c(routing.weights)};
}

inline ExpertsForwardOptions from_c(const garfish_experts_forward_options* options) {
  if (options == nullptr) return {};
  return {from_c(options->residual), from_c(options->next_norm), from_c(options->normed)};
}

inline RouterOptions from_c(const garfish_router_options* options) {
  if (options == nullptr) return {};
  return {.scoring = Scoring{options->scoring},
          .renormalize = options->renormalize,
          .scale = options->scale == 0 ? 1 : options->scale,
          .choice_bias = from_c(options->choice_bias)};
}

}  // namespace garfish::detail
