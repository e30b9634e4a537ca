#include <algorithm>
#include <thread>

#include "core/errors.hpp"
#include "diagnostics/experts_trial.hpp"
#include "diagnostics/floor.hpp"

namespace garfish {
namespace {

std::optional<double> floor_us(const ExpertsSpec& spec, Device device, const detail::ExpertsTrial& trial) {
  const std::optional<detail::Floor> up = detail::floor_of(spec.up, device);
  const std::optional<detail::Floor> down = detail::floor_of(spec.down, device);
  if (!up || !down) return std::nullopt;
  return std::max(trial.reached_experts() * (up->reading_us + down->reading_us),
                  trial.held_routes() * (up->row_us + down->row_us));
}

}  // namespace

std::vector<Timing> benchmark(const ExpertWeights& weights, DType activation_dtype, Device device,
                              std::span<const std::int64_t> tokens, const LinearOptions& layer_options,
                              const BenchmarkOptions& options) {
  for (const std::int64_t rows : tokens)
    detail::require(rows >= 1, "a benchmark needs at least 1 row, not ", rows);
  detail::require(!options.rounded_input, "experts cannot take a rounded x");
  const ExpertsSpec spec = ExpertsSpec::of(weights, activation_dtype);
  const Experts layer(spec, device, layer_options);
  LinearOptions plain = layer_options;
  plain.dependent_launch = false;
  const Experts plain_layer = device.is_cuda() ? Experts(spec, device, plain) : layer;
  const detail::ColdCopies packed = detail::cold_copies_of(weights, spec, device);

  std::vector<Timing> timings;
  for (const std::int64_t rows : tokens) {
    detail::ExpertsTrial trial(weights, spec, device, rows, detail::count_routings(spec, rows, packed),
                               options.skewed_routing);
    const auto time_us = [&](const Experts& timed) {
      if (device.is_cuda()) std::this_thread::sleep_for(detail::rest_before_timing);
      return trial.checked_us(timed, packed, detail::Effort::thorough);
    };
    Timing& timing = timings.emplace_back();
    if (options.chained) timing.chained_us = time_us(layer);
    const bool differs = device.is_cuda() || !options.chained;
    if (options.plain) timing.plain_us = differs ? time_us(plain_layer) : timing.chained_us;
    timing.floor_us = floor_us(spec, device, trial);
    timing.tactic = (options.chained ? layer : plain_layer).tactic(rows).name();
    timing.tuned = plain_layer.is_tuned(rows);
  }
  return timings;
}

}  // namespace garfish
