#include "api/output_check.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "api/backends.hpp"
#include "core/errors.hpp"
#include "core/sizes.hpp"

namespace garfish {
namespace detail {
namespace {

/// Rounding scale, weight and output each adds noise of at most 0.6 units; the error bound, being for the
/// worst case, would let a wrong term among thousands pass. In f32 the additions make most of the noise.
double noise_limit(const Weights& weights, DType activation_dtype) {
  const double additions = unit_roundoff(DType::f32) * std::sqrt(static_cast<double>(weights.inputs()));
  return 4 * std::max(operand_roundoff(weights.scheme, activation_dtype), additions);
}

OutputSample sample_of(const Weights& weights, std::int64_t tokens, std::int64_t max_products) {
  const std::int64_t total = tokens * weights.outputs();
  const std::int64_t affordable = std::max<std::int64_t>(max_products / weights.inputs(), 1);
  return {.total = total, .run_length = std::max<std::int64_t>(ceil_div(total, affordable), 1)};
}

Buffer activation_buffer(DType dtype, std::int64_t tokens, std::int64_t columns, Device device) {
  require(tokens >= 0 && tokens <= max_token_count, "cannot run ", tokens, " rows; the most is ",
          max_token_count);
  return {static_cast<std::size_t>(tokens * columns * byte_width(dtype)), device};
}

Matrix randomized(const Matrix& matrix) {
  fill_random(matrix, 1, 1);
  return matrix;
}

/// A thorough check takes about a tenth of a second on a CPU, and less on a GPU.
std::int64_t affordable_products(Device device, Effort effort) {
  return std::int64_t{1} << ((device.is_cuda() ? 30 : 24) - (effort == Effort::quick ? 4 : 0));
}

}  // namespace

OutputCheck::OutputCheck(const Weights& weights, const ConstMatrix& x, float alpha, std::int64_t max_products)
    : sample_(sample_of(weights, x.rows, max_products)),
      noise_limit_(noise_limit(weights, x.dtype)),
      expectations_(static_cast<std::size_t>(sample_.count()) * sizeof(Expectation), x.device),
      summaries_(static_cast<std::size_t>(sample_.batches()) * sizeof(ErrorSummary), x.device) {
  auto* expectations = reinterpret_cast<Expectation*>(expectations_.data());
  backend_of(x.device).run(ExpectOutputs{WeightsView(weights), x, alpha, sample_, expectations}, nullptr);
  synchronize(x.device);
}

Verification OutputCheck::operator()(const ConstMatrix& y) const {
  SummarizeErrors job{y, sample_, reinterpret_cast<const Expectation*>(expectations_.data()), nullptr};
  std::vector<ErrorSummary> summaries(static_cast<std::size_t>(job.count()));
  job.summaries = reinterpret_cast<ErrorSummary*>(summaries_.data());
  backend_of(y.device).run(job, nullptr);
  copy(summaries.data(), Device::cpu(), summaries_.data(), y.device, summaries_.size());

  ErrorSummary all;
  for (const ErrorSummary& summary : summaries) {
    all.worst_fraction_of_bound = std::max(all.worst_fraction_of_bound, summary.worst_fraction_of_bound);
    all.squared_errors += summary.squared_errors;
    all.squared_typical += summary.squared_typical;
  }
  const double noise = all.squared_errors == 0 ? 0 : std::sqrt(all.squared_errors / all.squared_typical);
  return {.passed = all.worst_fraction_of_bound <= 1 && noise <= noise_limit_,
          .worst_error = all.worst_fraction_of_bound,
          .relative_error = noise,
          .compared = sample_.count(),
          .total = sample_.total};
}

Trial::Trial(const Weights& weights, DType activation_dtype, Device device, std::int64_t tokens,
             Effort effort)
    : x_memory_(activation_buffer(activation_dtype, tokens, weights.inputs(), device)),
      y_memory_(activation_buffer(activation_dtype, tokens, weights.outputs(), device)),
      x_(randomized({x_memory_.data(), activation_dtype, {tokens, weights.inputs()}, device})),
      y_(y_memory_.data(), activation_dtype, {tokens, weights.outputs()}, device),
      check_(weights.to(device), x_, 1, affordable_products(device, effort)) {}

void Trial::poison() const {
  if (y_memory_.size() == 0) return;
  backend_of(y_.device).fill(y_memory_.data(), 0xFF, y_memory_.size(), nullptr);
  synchronize(y_.device);
}

}  // namespace detail

Verification verify(const Linear& layer, const Weights& weights, std::int64_t tokens) {
  const LayerSpec& spec = layer.spec();
  detail::require(weights.outputs() == spec.outputs && weights.inputs() == spec.inputs, "the weights are [",
                  weights.outputs(), ", ", weights.inputs(), "] but the layer is [", spec.outputs, ", ",
                  spec.inputs, "]");
  const Buffer workspace(layer.workspace_size(tokens), layer.device());
  const detail::Trial trial(weights, spec.activation_dtype, layer.device(), tokens);
  trial.poison();
  layer.forward(trial.x(), trial.y(), workspace.bytes());
  return trial.judge();
}

}  // namespace garfish
