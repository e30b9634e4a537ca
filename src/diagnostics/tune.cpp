#include "garfish/tuning.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"
#include "diagnostics/cold_copies.hpp"
#include "diagnostics/trial.hpp"
#include "layer/layer_plan.hpp"
#include "tuning/tuner.hpp"

namespace garfish {
namespace detail {
namespace {

/// How many calls make a series that is long enough to time.
std::int64_t series_calls(const Executor& executor, std::int64_t tokens) {
  constexpr double shortest_series_us = 400;
  return 1 + std::llround(shortest_series_us / executor.estimated_us(tokens));
}

/// The random layer that every candidate runs.
struct SampleLayer {
  SampleLayer(const LayerSpec& spec, Device device, std::int64_t calls)
      : layout(spec), weights(sample_weights(spec, device)), packed(weights, spec.activation_dtype, calls) {}

  PackedLayout layout;
  Weights weights;
  ColdCopies packed;
};

/// Times executors on one number of tokens, and checks their outputs.
class LayerStopwatch {
 public:
  LayerStopwatch(const SampleLayer& layer, DType dtype, bool dependent_launch, std::int64_t tokens)
      : layer_(layer),
        dependent_launch_(dependent_launch),
        trial_(layer.weights, dtype, layer.weights.device(), tokens, Effort::quick) {}

  double operator()(const Executor& executor) {
    const Device device = trial_.x().device;
    const Pipeline pipeline(layer_.layout, backend_of(device).jobs(), executor);
    Call call{.packed = nullptr,
              .settled = true,
              .x = trial_.x(),
              .y = trial_.y(),
              .dependent_launch = dependent_launch_,
              .stream = nullptr};
    const std::size_t needed = pipeline.workspace_used(call);
    if (workspace_.size() < needed) workspace_ = Buffer(needed, device);
    call.workspace = workspace_.data();
    const auto run = [&](std::int64_t /*index*/, Stream stream) {
      call.packed = layer_.packed[next_copy_++].data();
      call.stream = stream;
      pipeline.run(call);
    };
    // Every candidate gets as many calls as the first, so that what a series costs to start weighs the same.
    if (calls_ == 0)
      calls_ = std::clamp(series_calls(executor, trial_.x().rows), fewest_calls(), layer_.packed.count());

    trial_.poison();
    const double us = backend_of(device).timer().time_us(run, calls_, Effort::quick);
    const Verification verdict = trial_.judge();
    if (!verdict.passed) fail(ErrorCode::internal, "its output is wrong");
    if (errors_.try_emplace(executor.name(), verdict.relative_error).first->second != verdict.relative_error)
      fail(ErrorCode::internal, "its output differs from run to run");
    return dependent_launch_ ? us * executor.slowdown_in_models() : us;
  }

 private:
  /// Long calls would take too long to go through all copies, and their x and y clear the cache anyway.
  [[nodiscard]] std::int64_t fewest_calls() const {
    constexpr std::int64_t cycled_bytes = std::int64_t{128} << 20;
    const auto operand_bytes = static_cast<std::int64_t>(extent_bytes(trial_.x()) + extent_bytes(trial_.y()));
    return std::clamp<std::int64_t>(ceil_div(cycled_bytes - operand_bytes, layer_.packed[0].size()), 1,
                                    layer_.packed.count());
  }

  const SampleLayer& layer_;
  bool dependent_launch_;
  Trial trial_;
  std::int64_t next_copy_ = 0;
  std::int64_t calls_ = 0;
  Buffer workspace_;
  std::map<std::string, double> errors_;  ///< By tactic. Any change in the sampled outputs changes it.
};

}  // namespace
}  // namespace detail

TuningReport tune(const LayerSpec& spec, Device device, const LinearOptions& layer_options,
                  const TuneOptions& options) {
  const detail::PackedLayout layout(spec);
  const detail::Backend& backend = detail::backend_of(device);
  const detail::TacticTable untuned = detail::untuned_table(layout, device, layer_options);
  std::unique_ptr<detail::SampleLayer> sample;
  const auto can_run = [&](std::int64_t tokens, const std::string& tactic) {
    return untuned.find(tactic) != nullptr ||
           detail::restore_tactic(layout, device, layer_options, tokens, tactic) != nullptr;
  };
  const auto search = [&](std::int64_t tokens, detail::Contest& contest) {
    if (!layer_options.batch_invariant && contest.is_open())
      backend.tactics().search(layout, layer_options, tokens, contest);
  };
  const auto prepare = [&] {
    sample = std::make_unique<detail::SampleLayer>(spec, device, detail::series_calls(untuned.choice(1), 1));
  };
  const auto stopwatch = [&](std::int64_t tokens) {
    return detail::LayerStopwatch(*sample, spec.activation_dtype, layer_options.dependent_launch, tokens);
  };
  const auto workspace_size = [&](const detail::Executor& executor, std::int64_t tokens) {
    return detail::Pipeline(layout, backend.jobs(), executor).workspace_size(tokens);
  };
  const detail::Operation operation{.untuned = untuned,
                                    .baseline = untuned.find(detail::heuristic_tactic),
                                    .can_run = can_run,
                                    .prepare = prepare,
                                    .search = search,
                                    .stopwatch = stopwatch,
                                    .clock = detail::steady_seconds,
                                    .workspace_size = workspace_size};
  const detail::TuningKey key{detail::describe_problem(spec, layer_options),
                              backend.tactics().tuning_environment()};
  return detail::tune_operation(operation, key, detail::TuningStore::of(layer_options.cache), options);
}

}  // namespace garfish
