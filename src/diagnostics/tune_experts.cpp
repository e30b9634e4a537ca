#include <algorithm>
#include <memory>
#include <optional>

#include "diagnostics/experts_trial.hpp"
#include "garfish/tuning.hpp"
#include "layer/experts_plan.hpp"
#include "tuning/tuner.hpp"

namespace garfish {

TuningReport tune(const ExpertsSpec& spec, Device device, const LinearOptions& layer_options,
                  const TuneOptions& options) {
  const detail::ExpertsLayout layout(spec);
  const detail::Backend& backend = detail::backend_of(device);
  const detail::TacticTable untuned = detail::untuned_table(layout, device, layer_options);
  const Experts layer(spec, device, layer_options);
  const std::vector<Tactic> tactics = layer.tactics(1);
  const ExpertWeights weights = sample_weights(spec, device);
  std::optional<detail::ColdCopies> packed;
  const auto stopwatch = [&](std::int64_t tokens) {
    const auto trial = std::make_shared<detail::ExpertsTrial>(weights, spec, device, tokens,
                                                              detail::count_routings(spec, tokens, *packed));
    return [&, trial](const detail::Executor& executor) {
      const Tactic& tactic = *std::ranges::find(tactics, executor.name(), &Tactic::name);
      return trial->checked_us(layer.with_tactic(tactic), *packed, detail::Effort::quick);
    };
  };
  const auto workspace_size = [&](const detail::Executor& executor, std::int64_t tokens) {
    return detail::ExpertsPipeline(layout, backend, executor).workspace_size(tokens);
  };
  const detail::Operation operation{
      .untuned = untuned,
      .can_run = [&](std::int64_t /*tokens*/,
                     const std::string& tactic) { return untuned.find(tactic) != nullptr; },
      .prepare = [&] { packed = detail::cold_copies_of(weights, spec, device); },
      .search = [](std::int64_t /*tokens*/, detail::Contest& /*contest*/) {},
      .stopwatch = stopwatch,
      .clock = detail::steady_seconds,
      .workspace_size = workspace_size};
  const detail::TuningKey key{detail::describe_problem(spec, layer_options),
                              backend.tactics().tuning_environment()};
  return detail::tune_operation(operation, key, detail::TuningStore::of(layer_options.cache), options);
}

}  // namespace garfish
