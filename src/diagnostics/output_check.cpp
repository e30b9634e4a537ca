#include "diagnostics/output_check.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "core/sizes.hpp"
#include "devices/backends.hpp"
#include "layer/operands.hpp"

namespace garfish::detail {
namespace {

/// The limit on the relative RMS error. The error bound alone is for the worst case, and would let one wrong
/// term among thousands pass. Rounding the scale, the weight and the output each adds noise of at most 0.6
/// units of round-off. In f32 the additions make most of the noise. Where FP8 tensor cores add all K
/// products, each addition loses up to 2^-13 of a sum that grows as the root of their number, which makes at
/// most 0.6 units of 2^-14 * sqrt(K). The limit stays below 1, which is the noise of outputs that are all
/// zero.
double noise_limit(const WeightsView& weights, DType activation_dtype) {
  const bool has_short_sums = weights.scheme.weight_type == WeightType::int4_fast;
  const double additions = (has_short_sums ? 0x1p-14 : unit_roundoff(DType::f32)) *
                           std::sqrt(static_cast<double>(weights.inputs()));
  return std::min(4 * std::max(operand_roundoff(weights.scheme, activation_dtype), additions), 0.5);
}

/// A sample of `total` outputs that costs at most `max_products`, where each output costs `products`.
OutputSample sample_of(std::int64_t total, std::int64_t products, std::int64_t max_products) {
  const std::int64_t affordable = std::max<std::int64_t>(max_products / products, 1);
  return {.total = total, .run_length = std::max<std::int64_t>(ceil_div(total, affordable), 1)};
}

OutputSample sample_of(const Weights& weights, const ForwardOptions& options, std::int64_t tokens,
                       std::int64_t max_products) {
  const std::int64_t sums_each = weights.gate && !options.ungated ? 2 : 1;
  return sample_of(tokens * weights.outputs() / sums_each, sums_each * weights.inputs(), max_products);
}

}  // namespace

std::int64_t affordable_products(Device device, Effort effort) {
  return std::int64_t{1} << ((device.is_cuda() ? 30 : 24) - (effort == Effort::quick ? 4 : 0));
}

OutputCheck::OutputCheck(OutputSample sample, Device device)
    : sample_(sample),
      summaries_(static_cast<std::size_t>(sample_.batches()) * sizeof(ErrorSummary), device) {}

OutputCheck::OutputCheck(const Weights& weights, const ConstMatrix& x, const ForwardOptions& options,
                         DType activation_dtype, DType output_dtype, std::int64_t max_products)
    : OutputCheck(sample_of(weights, options, x.rows, max_products), x.device) {
  const Backend& backend = backend_of(x.device);
  WeightsView view(weights);
  const bool rounds = view.scheme.input_rounding != InputRounding::none;
  const Buffer memory(rounds ? x.rows * view.positions() * sizeof(RoundedInput) : 0, x.device);
  auto* rounded = reinterpret_cast<RoundedInput*>(memory.data());
  if (rounds) backend.jobs().run(RoundInputs{view, x, GivenScales::of(options), rounded}, nullptr);
  const auto expect_as = [&](WeightType type) {
    view.scheme.weight_type = type;
    backend.jobs().run(ExpectOutputs{view, x, rounded, activation_dtype, output_dtype, options.alpha,
                                     Finish::of(weights.gate, options), sample_,
                                     add_reference(noise_limit(view, activation_dtype))},
                       nullptr);
  };
  expect_as(stored_type(weights.scheme.weight_type));
  if (weights.scheme.weight_type == WeightType::int4_fast) expect_as(WeightType::int4_fast);
  synchronize(x.device);
}

OutputCheck::OutputCheck(const RouteRows& terms, std::int64_t max_products)
    : OutputCheck(sample_of(terms.rows.rows / terms.top_k * terms.rows.columns, terms.top_k, max_products),
                  terms.rows.device) {
  backend_of(terms.rows.device)
      .jobs()
      .run(ExpectCombined{terms, sample_, add_reference(4 * unit_roundoff(terms.rows.dtype))}, nullptr);
}

Expectation* OutputCheck::add_reference(double noise_limit) {
  const std::size_t bytes = static_cast<std::size_t>(sample_.count()) * sizeof(Expectation);
  references_.push_back({Buffer(bytes, summaries_.device()), noise_limit});
  return reinterpret_cast<Expectation*>(references_.back().expectations.data());
}

Verification OutputCheck::operator()(const ConstMatrix& y) const {
  std::vector<Verification> verdicts;
  verdicts.reserve(references_.size());
  for (const Reference& reference : references_) verdicts.push_back(compare(y, reference));
  // If both fail, prefer one that is within its error bound, since that is the more informative.
  return std::ranges::min(verdicts, {}, [](const Verification& verdict) {
    return std::tuple(!verdict.passed, verdict.worst_error > 1, verdict.relative_error);
  });
}

Verification OutputCheck::compare(const ConstMatrix& y, const Reference& reference) const {
  SummarizeErrors job{y, sample_, reinterpret_cast<const Expectation*>(reference.expectations.data()),
                      nullptr};
  std::vector<ErrorSummary> summaries(static_cast<std::size_t>(job.count()));
  job.summaries = reinterpret_cast<ErrorSummary*>(summaries_.data());
  backend_of(y.device).jobs().run(job, nullptr);
  copy(summaries.data(), Device::cpu(), summaries_.data(), y.device, summaries_.size());

  ErrorSummary all;
  for (const ErrorSummary& summary : summaries) {
    all.worst_fraction_of_bound = std::max(all.worst_fraction_of_bound, summary.worst_fraction_of_bound);
    all.squared_errors += summary.squared_errors;
    all.squared_typical += summary.squared_typical;
  }
  const double noise = all.squared_errors == 0 ? 0 : std::sqrt(all.squared_errors / all.squared_typical);
  return {.passed = all.worst_fraction_of_bound <= 1 && noise <= reference.noise_limit,
          .worst_error = all.worst_fraction_of_bound,
          .relative_error = noise,
          .compared = sample_.count(),
          .total = sample_.total};
}

}  // namespace garfish::detail
