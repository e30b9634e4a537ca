#include <algorithm>
#include <thread>

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "diagnostics/cold_copies.hpp"
#include "diagnostics/floor.hpp"
#include "diagnostics/trial.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish {
namespace detail {
namespace {

/// One layer's weights, with input and the reference for it.
class Workload {
 public:
  Workload(const Weights& weights, DType activation_dtype, std::int64_t tokens, bool rounded_input = false)
      : spec_(LayerSpec::of(weights, activation_dtype)),
        weights_(weights),
        packed_(weights, activation_dtype),
        trial_(weights, activation_dtype, weights.device(), tokens, Effort::thorough, rounded_input) {}

  [[nodiscard]] Linear layer(const LinearOptions& options) const {
    return {spec_, packed_[0], trial_.x().device, options};
  }

  [[nodiscard]] double time_us(const Linear& layer) const {
    if (!layer.device().is_cuda()) return checked_us(layer, packed_);
    // A rough time says how many calls a replay has, and so how many copies it needs.
    const double calls = shortest_replay_us / series_us(layer, packed_, Effort::quick);
    return checked_us(layer, ColdCopies(weights_, spec_.activation_dtype, 1 + static_cast<int>(calls)));
  }

 private:
  [[nodiscard]] double checked_us(const Linear& layer, const ColdCopies& packed) const {
    const std::int64_t tokens = trial_.x().rows;
    trial_.poison();
    if (layer.device().is_cuda()) std::this_thread::sleep_for(rest_before_timing);
    const double us = series_us(layer, packed, Effort::thorough);
    if (!trial_.judge().passed)
      fail(ErrorCode::internal, layer.tactic(tokens).name(), " gave a wrong result for ", tokens, " rows");
    return us;
  }

  [[nodiscard]] double series_us(const Linear& layer, const ColdCopies& packed, Effort effort) const {
    const Buffer workspace(layer.workspace_size(trial_.x().rows), layer.device());
    const auto call = [&](std::int64_t index, Stream stream) {
      layer.with_buffer(packed[index])
          .settled()
          .forward(trial_.x(), trial_.y(), workspace.bytes(), stream,
                   {.input_scales = trial_.input_scales()});
    };
    return backend_of(layer.device()).timer().time_us(call, packed.count(), effort);
  }

  LayerSpec spec_;
  Weights weights_;
  ColdCopies packed_;
  Trial trial_;
};

/// A dense layer that is portable and untuned has one tactic: the first choice of cuBLASLt's heuristic.
std::optional<double> time_cublas(const Weights& weights, DType dtype, std::int64_t tokens) {
  const Device device = weights.device();
  const Buffer memory(
      static_cast<std::size_t>((weights.outputs() * (weights.inputs() + 1)) * byte_width(dtype)), device);
  const Matrix values(memory.data(), dtype, {weights.outputs(), weights.inputs()}, device);
  dequantize(weights, values);
  Weights dense = Weights::dense(values);
  if (weights.scheme.is_dense()) dense.scheme = weights.scheme;
  if (weights.bias.data != nullptr) {
    const Matrix bias(memory.bytes().last(weights.outputs() * byte_width(dtype)).data(), dtype,
                      {weights.outputs()}, device);
    convert(weights.bias, bias);
    dense.bias = bias;
  }
  const Workload workload(dense, dtype, tokens);
  try {
    return workload.time_us(workload.layer({.portable = true, .cache = TuningCache::in_memory()}));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    return std::nullopt;
  }
}

std::optional<double> floor_us(const LayerSpec& spec, Device device, std::int64_t tokens) {
  const std::optional<Floor> floor = floor_of(spec, device);
  if (!floor) return std::nullopt;
  return std::max(floor->reading_us, floor->row_us * static_cast<double>(tokens));
}

}  // namespace
}  // namespace detail

Timing benchmark(const Weights& weights, DType activation_dtype, Device device, std::int64_t tokens,
                 const LinearOptions& layer_options, const BenchmarkOptions& options) {
  detail::require(tokens >= 1, "a benchmark needs at least 1 row, not ", tokens);
  const Weights local = weights.to(device);
  const detail::Workload workload(local, activation_dtype, tokens, options.rounded_input);
  const Linear layer = workload.layer(layer_options);
  LinearOptions plain = layer_options;
  plain.dependent_launch = false;
  const Linear plain_layer = device.is_cuda() ? workload.layer(plain) : layer;

  Timing timing;
  if (options.chained) timing.chained_us = workload.time_us(layer);
  const bool differs = device.is_cuda() || !options.chained;
  if (options.plain) timing.plain_us = differs ? workload.time_us(plain_layer) : timing.chained_us;
  if (options.cublas && device.is_cuda())
    timing.cublas_us = detail::time_cublas(local, activation_dtype, tokens);
  timing.floor_us = detail::floor_us(layer.spec(), device, tokens);
  timing.tactic = (options.chained ? layer : plain_layer).tactic(tokens).name();
  timing.tuned = plain_layer.is_tuned(tokens);  // It also takes the results for chained calls.
  return timing;
}

}  // namespace garfish
