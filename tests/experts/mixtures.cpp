#include "experts/mixtures.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "core/random.hpp"
#include "diagnostics/experts_trial.hpp"
#include "reference/reference.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

/// A layer's exact weights, with its pre-scale folded in.
class ExactLayer {
 public:
  explicit ExactLayer(const Weights& given) : bias_(given.outputs()) {
    const Weights weights = given.to(Device::cpu());
    const Tensor dense(DType::f32, weights.outputs(), weights.inputs());
    dequantize(weights, dense.view());
    values_ = values_of(dense.view());
    if (weights.bias.data != nullptr) bias_ = values_of(weights.bias);
    if (weights.pre_scale.data != nullptr) pre_scale_ = values_of(weights.pre_scale);
  }

  std::vector<double> operator()(std::vector<double> x) const {
    for (std::size_t input = 0; input < pre_scale_.size(); ++input) x[input] *= pre_scale_[input];
    std::vector<double> y(bias_.size());
    for (std::size_t output = 0; output < y.size(); ++output)
      y[output] = std::inner_product(x.data(), x.data() + x.size(), &values_[output * x.size()],
                                     double{bias_[output]});
    return y;
  }

 private:
  std::vector<float> values_;
  std::vector<float> bias_;
  std::vector<float> pre_scale_;
};

class ExactExpert {
 public:
  ExactExpert(const Expert& expert, Activation activation)
      : up_(expert.up), down_(expert.down), gate_(expert.up.gate), activation_(activation) {}

  std::vector<double> operator()(const std::vector<double>& x) const {
    const std::vector<double> outputs = up_(x);
    std::vector<double> active(outputs.size() / (gate_ ? 2 : 1));
    const Gate formula = gate_.value_or(Gate{activation_});
    const double limit = formula.limit;
    for (std::size_t index = 0; index < active.size(); ++index) {
      active[index] = detail::exact_activation(formula, std::min(outputs[index], limit));
      if (gate_)
        active[index] *= std::clamp(outputs[active.size() + index], -limit, limit) + formula.up_offset;
    }
    return down_(active);
  }

 private:
  ExactLayer up_;
  ExactLayer down_;
  std::optional<Gate> gate_;
  Activation activation_;
};

}  // namespace

ExpertsSpec experts_like(const LayerSpec& model, const Mixture& mixture, std::int64_t hidden,
                         std::int64_t intermediate, std::optional<Gate> gate) {
  const auto shaped = [&](std::int64_t outputs, std::int64_t inputs) {
    LayerSpec spec = model;
    spec.outputs = outputs;
    spec.inputs = inputs;
    spec.gate.reset();
    if (model.order_length > 0) spec.order_length = inputs + model.order_length - model.inputs;
    return spec;
  };
  ExpertsSpec spec{mixture, shaped(intermediate * (gate ? 2 : 1), hidden), shaped(hidden, intermediate)};
  spec.up.gate = gate;
  return spec;
}

ExpertWeights held_experts(const ExpertsSpec& spec, Device device) {
  const ExpertWeights sample = sample_weights(spec, device);
  std::vector<Expert> experts(spec.mixture.experts);
  for (int index = 0; index < spec.mixture.experts; ++index) experts[index] = sample.expert(index);
  return ExpertWeights::of(std::move(experts), spec.mixture);
}

std::vector<Experts> all_tactics(const ExpertWeights& weights, DType activation_dtype, Device device) {
  std::vector<Experts> layers;
  for (const bool portable : {false, true}) {
    const Experts layer(weights, activation_dtype, device, {.portable = portable});
    for (const Tactic& tactic : layer.tactics(1)) layers.push_back(layer.with_tactic(tactic));
  }
  return layers;
}

void expect_all_tactics_right(const ExpertsSpec& spec, Device device,
                              const std::vector<std::int64_t>& token_counts, bool skewed) {
  const ExpertWeights weights = held_experts(spec, device);
  const std::vector<Experts> layers = all_tactics(weights, spec.up.activation_dtype, device);
  for (const std::int64_t tokens : token_counts) {
    detail::ExpertsTrial trial(weights, spec, device, tokens, 1, skewed);
    // Most tactics give the very bits of another, and comparing those is far quicker than the reference.
    std::set<std::string> verified;
    for (const Experts& layer : layers) {
      trial.prepare(layer);
      trial.run(layer, 0, nullptr);
      std::string bits(trial.y().rows * trial.y().columns * bit_width(trial.y().dtype) / 8, '\0');
      copy(bits.data(), Device::cpu(), trial.y().data, device, bits.size());
      if (!verified.insert(std::move(bits)).second) continue;
      ASSERT_TRUE(passed(trial.judge(layer, 4)))
          << spec.description() << ", " << tokens << " rows, " << layer.tactic(1).name();
    }
  }
}

Ids random_ids(std::int64_t tokens, int top_k, int experts, std::uint64_t seed) {
  Ids ids(tokens);
  std::int64_t draws = 0;
  for (std::vector<std::int64_t>& own : ids) {
    while (std::ssize(own) < top_k) {
      const auto id = static_cast<std::int64_t>(detail::random_bits(seed, draws++) % experts);
      if (std::ssize(own) >= experts || std::ranges::find(own, id) == own.end()) own.push_back(id);
    }
  }
  return ids;
}

Tensor tensor_of(const Ids& ids, int top_k, DType dtype, Device device) {
  Tensor tensor(dtype, std::ssize(ids), top_k, device);
  std::vector<std::int64_t> wide;
  for (const std::vector<std::int64_t>& own : ids) wide.insert(wide.end(), own.begin(), own.end());
  const std::vector<std::int32_t> narrow(wide.begin(), wide.end());
  copy(tensor.buffer().data(), device,
       dtype == DType::int64 ? static_cast<const void*>(wide.data()) : narrow.data(), Device::cpu(),
       tensor.buffer().size());
  return tensor;
}

RoutedCall::RoutedCall(const ExpertsSpec& spec, Ids chosen, Device device, std::uint64_t seed)
    : listed_ids(std::move(chosen)),
      x(Tensor::random(spec.up.activation_dtype, std::ssize(listed_ids), spec.hidden_size(), device, seed)),
      ids(tensor_of(listed_ids, spec.mixture.top_k, DType::int32, device)),
      weights(Tensor::random(DType::f32, std::ssize(listed_ids), spec.mixture.top_k, device, seed + 100)) {}

void RoutedCall::run(const Experts& layer, const Matrix& y, const ExpertsForwardOptions& options) const {
  const Buffer workspace = poisoned_buffer(layer.workspace_size(y.rows), layer.device());
  layer.forward(x.view(), routing(), y, workspace.bytes(), nullptr, options);
  synchronize(layer.device());
}

std::vector<float> RoutedCall::outputs(const Experts& layer) const {
  const Tensor y(x.view().dtype, x.view().rows, x.view().columns, layer.device());
  run(layer, y.view());
  return values_of(y.view());
}

std::vector<float> RoutedCall::exact_outputs(const ExpertWeights& experts) const {
  const Mixture& mixture = experts.mixture;
  const std::int64_t columns = x.view().columns;
  const std::vector<float> inputs = values_of(x.view());
  const std::vector<float> factors = values_of(weights.view());
  std::vector<double> sums(inputs.size());
  std::map<std::int64_t, ExactExpert> exact;
  for (std::int64_t route = 0; route < std::ssize(factors); ++route) {
    const std::int64_t token = route / mixture.top_k;
    const std::int64_t id = listed_ids[token][route % mixture.top_k];
    if (id < mixture.first_expert || id >= mixture.first_expert + mixture.experts) continue;
    if (!exact.contains(id))
      exact.emplace(
          id, ExactExpert(experts.expert(static_cast<int>(id - mixture.first_expert)), mixture.activation));
    std::vector<double> row(inputs.begin() + token * columns, inputs.begin() + (token + 1) * columns);
    for (double& value : row) value *= mixture.weights_on_input ? factors[route] : 1;
    row = exact.at(id)(row);
    for (std::int64_t column = 0; column < columns; ++column)
      sums[token * columns + column] += row[column] * (mixture.weights_on_input ? 1 : factors[route]);
  }
  return {sums.begin(), sums.end()};
}

double tolerance_of(DType dtype) {
  // Each projection's weights, the intermediates, the routes' rows and y are rounded, each by about 0.4
  // units, and a gate or a square doubles what came before. In f32 the additions count for more.
  return dtype == DType::f32 ? 1e-5 : 4 * detail::unit_roundoff(dtype);
}

::testing::AssertionResult are_close(const std::vector<float>& values, const std::vector<float>& exact,
                                     std::int64_t columns, double tolerance) {
  if (values.size() != exact.size()) return ::testing::AssertionFailure() << "the sizes differ";
  for (std::int64_t first = 0; first < std::ssize(exact); first += columns) {
    double error = 0;
    double norm = 0;
    for (std::int64_t index = first; index < first + columns; ++index) {
      error = std::hypot(error, double{values[index]} - exact[index]);
      norm = std::hypot(norm, exact[index]);
    }
    if (!(error <= tolerance * norm))
      return ::testing::AssertionFailure()
             << "row " << first / columns << " is off by " << error << " of " << norm;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace garfish::testing
