#include "layer/layer_plan.hpp"

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "tuning/invariance.hpp"

namespace garfish::detail {
namespace {

std::string describe_groups(const Scheme& scheme) {
  constexpr std::string_view zero_kinds[] = {"symmetric", "zero points", "offsets"};
  // Rounding scales to powers of two takes no time, so such layers share the tuning of the others.
  constexpr std::string_view roundings[] = {"", ", static", ", per token", ", per group", "", ", per group"};
  return concat("group ", scheme.group_size,
                scheme.group_outputs != 1 ? concat(" by ", scheme.group_outputs) : "", ", ",
                zero_kinds[static_cast<int>(scheme.zero_kind)],
                roundings[static_cast<int>(scheme.input_rounding)]);
}

/// Whether the layer's tuning depends on `cublas_workspace_size`, since a cached cuBLASLt tactic may need all
/// of that.
bool depends_on_workspace(const Scheme& scheme) {
  return scheme.is_dense() ||
         (scheme.weight_type == WeightType::fp8 && scheme.input_rounding != InputRounding::none);
}

}  // namespace

TacticTable untuned_table(const PackedLayout& layout, Device device, const LinearOptions& options) {
  constexpr std::size_t most_workspace = std::size_t{1} << 40;
  require(options.cublas_workspace_size <= most_workspace, "cublas_workspace_size is ",
          options.cublas_workspace_size, " but may be at most ", most_workspace);
  backend_of(device).jobs().prepare_row_passes(layout.spec.activation_dtype);
  Executors executors = backend_of(device).tactics().executors(layout, options);
  if (options.batch_invariant) executors = keep_one_summation_order(std::move(executors));
  if (executors.empty()) {
    fail(ErrorCode::unsupported, layout.spec.scheme.name(), " layers cannot be batch-invariant on ",
         device.name(), ", where only cuBLASLt runs them");
  }
  return TacticTable(std::move(executors));
}

std::unique_ptr<const Executor> restore_tactic(const PackedLayout& layout, Device device,
                                               const LinearOptions& options, std::int64_t tokens,
                                               const std::string& tactic) {
  return options.batch_invariant ? nullptr
                                 : backend_of(device).tactics().restore(layout, options, tokens, tactic);
}

std::string describe_problem(const LayerSpec& spec, const LinearOptions& options) {
  const Scheme& scheme = spec.scheme;
  return concat(
      "linear ", spec.outputs, "x", spec.inputs, ", ", scheme.name(),
      scheme.is_dense() ? "" : concat(", ", describe_groups(scheme), ", ", name(spec.activation_dtype)),
      depends_on_workspace(scheme) ? concat(", workspace ", options.cublas_workspace_size) : "",
      spec.has_pre_scale ? concat(", pre-scale in ", name(spec.pre_scale_dtype)) : "",
      spec.order_length > 0 ? concat(", order of ", spec.order_length) : "",
      spec.has_channel_scale ? ", channel scale" : "", spec.has_bias ? ", bias" : "",
      describe_options(options));
}

LayerPlan::LayerPlan(const LayerSpec& spec, Device location, const LinearOptions& options)
    : layout(spec),
      device(location),
      jobs(backend_of(device).jobs()),
      dependent_launch(options.dependent_launch),
      table(
          untuned_table(layout, device, options), backend_of(device).tactics(), options,
          [&](const LinearOptions& variant) { return describe_problem(spec, variant); },
          [&](std::int64_t tokens, const std::string& tactic) {
            return restore_tactic(layout, device, options, tokens, tactic);
          }) {}

}  // namespace garfish::detail
