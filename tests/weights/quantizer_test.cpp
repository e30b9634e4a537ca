#include "garfish/quantizer.hpp"

#include <numeric>

#include "quantizer/error_bounds.hpp"
#include "support/environment.hpp"
#include "support/tensor.hpp"
#include "weights/dense_sample.hpp"

namespace garfish::testing {
namespace {

constexpr std::int64_t outputs = 70;
constexpr std::int64_t inputs = 128;

std::vector<Scheme> some_schemes() {
  return {{.group_size = 32},
          {.group_size = 64, .zero_kind = ZeroKind::point},
          {.zero_kind = ZeroKind::offset},
          {.weight_type = WeightType::int8, .group_size = Scheme::whole_row},
          Scheme::parse("fp8a16"),
          Scheme::parse("nvfp4a16"),
          Scheme::parse("mxfp4a16")};
}

std::vector<float> values_of(const Weights& weights) {
  const Tensor dense(DType::f32, weights.outputs(), weights.inputs(), weights.device());
  dequantize(weights, dense.view());
  return testing::values_of(dense.view());
}

Tensor row_of(const std::vector<std::int32_t>& numbers, Device device) {
  const Tensor row(DType::int32, 1, std::ssize(numbers), device);
  copy(row.view().data, device, numbers.data(), Device::cpu(), numbers.size() * sizeof(std::int32_t));
  return row;
}

class Calibrated : public DeviceTest {
 protected:
  /// Rounds all inputs in order, each passing `share` of its error to every later one. Returns the errors.
  static std::vector<float> round_all(Quantizer& quantizer, const ConstMatrix& values, float share) {
    std::vector<std::int32_t> order(inputs);
    std::iota(order.begin(), order.end(), 0);
    const Tensor feedback(DType::f32, inputs, inputs, [share](auto, auto) { return share; }, values.device);
    const Tensor errors(DType::f32, outputs, inputs, [](auto, auto) { return 0.0F; }, values.device);
    quantizer.round(row_of(order, values.device).view(), values, feedback.view(), errors.view());
    return testing::values_of(errors.view());
  }
};
GARFISH_ON_EACH_DEVICE(Calibrated);

TEST_P(Calibrated, ImportanceLowersTheErrorThatItWeighs) {
  const auto importance_of = [](std::int64_t, std::int64_t input) { return input % 8 == 3 ? 1.0F : 0.01F; };
  const Tensor importance(DType::f32, 1, inputs, importance_of, device());
  const Tensor importance_on_host(DType::f32, 1, inputs, importance_of);
  DenseSample dense(DType::bf16, outputs, inputs);
  const auto weighted_error = [&](const Weights& weights) {
    const std::vector<float> values = values_of(weights);
    double sum = 0;
    for (std::int64_t place = 0; place < outputs * inputs; ++place)
      sum += importance_of(0, place) * std::pow(values[place] - dense.at(place / inputs, place % inputs), 2);
    return sum;
  };
  for (const Scheme& scheme : some_schemes()) {
    SCOPED_TRACE(scheme.description());
    const Weights plain = quantize(dense.matrix(), scheme, QuantizeMethod::search);
    EXPECT_TRUE(bytes_of(Quantizer(dense.on(device()), scheme).weights()) == bytes_of(plain));
    const Weights weighted = Quantizer(dense.on(device()), scheme, {importance.view()}).weights();
    EXPECT_TRUE(bytes_of(weighted) ==
                bytes_of(Quantizer(dense.matrix(), scheme, {importance_on_host.view()}).weights()));
    if (scheme.weight_type != WeightType::fp8) {
      EXPECT_LT(weighted_error(weighted), weighted_error(plain));
    }
  }
}

TEST_P(Calibrated, WithoutFeedbackEachValueGetsItsNearestCode) {
  DenseSample dense(DType::f32, outputs, inputs);
  const ConstMatrix matrix = dense.on(device());
  for (const Scheme& scheme : some_schemes()) {
    SCOPED_TRACE(scheme.description());
    Quantizer quantizer(matrix, scheme);
    const std::vector<float> nearest = values_of(quantizer.weights());
    round_all(quantizer, Tensor::random(DType::f32, outputs, inputs, device()).view(), 0);
    ASSERT_NE(values_of(quantizer.weights()), nearest);
    const std::vector<float> errors = round_all(quantizer, matrix, 0);
    ASSERT_EQ(values_of(quantizer.weights()), nearest);
    for (std::int64_t place = 0; place < outputs * inputs; ++place)
      ASSERT_NEAR(errors[place], dense.at(place / inputs, place % inputs) - nearest[place], 1e-8);
  }
}

/// Inputs that are always equal see only the sum of a row, which full feedback keeps within about a step.
TEST_P(Calibrated, LaterInputsMakeUpForEarlierErrors) {
  DenseSample dense(DType::f32, outputs, inputs);
  const ConstMatrix matrix = dense.on(device());
  const auto error_of_sums = [&](const Weights& weights) {
    const std::vector<float> values = values_of(weights);
    double total = 0;
    for (std::int64_t output = 0; output < outputs; ++output) {
      double sum = 0;
      for (std::int64_t input = 0; input < inputs; ++input)
        sum += values[output * inputs + input] - dense.at(output, input);
      total += sum * sum;
    }
    return total;
  };
  for (const Scheme& scheme : some_schemes()) {
    Quantizer quantizer(matrix, scheme);
    const double before = error_of_sums(quantizer.weights());
    round_all(quantizer, matrix, 1);
    EXPECT_LT(error_of_sums(quantizer.weights()), before / 20) << scheme.description();
  }
}

TEST_P(Calibrated, ChangesOnlyTheInputsThatItIsGiven) {
  DenseSample dense(DType::bf16, outputs, inputs - 1);
  Quantizer quantizer(dense.on(device()), {});
  const std::vector<float> before = values_of(quantizer.weights());
  const auto zeros = [](std::int64_t rows) {
    return Tensor(DType::f32, rows, 4, [](auto, auto) { return 0.0F; }, device());
  };
  const Tensor values = zeros(outputs);
  const Tensor feedback = zeros(4);
  const Tensor errors = zeros(outputs);
  const Tensor chosen = row_of({126, -1, 5, 127}, device());
  quantizer.round(chosen.view(), values.view(), feedback.view(), errors.view());
  const std::vector<float> after = values_of(quantizer.weights());
  for (std::size_t place = 0; place < after.size(); ++place) {
    const std::size_t input = place % (inputs - 1);
    ASSERT_EQ(after[place], input == 126 || input == 5 ? 0 : before[place]) << place;
  }
}

TEST(Quantizer, ScalesCoverTheMagnitudesThatItIsGiven) {
  const DenseSample dense(DType::bf16, 16, 64);
  const Scheme nvfp4 = Scheme::parse("nvfp4");
  EXPECT_EQ(Quantizer(dense.matrix(), nvfp4).weights().input_scale, 0);
  const Weights shared =
      Quantizer(dense.matrix(), nvfp4, {.shared_magnitude = 2688 * 3, .input_magnitude = 2688}).weights();
  EXPECT_EQ(shared.input_scale, 1);
  EXPECT_EQ(detail::load_float(shared.channel_scale, 0, 0), 4);
  Scheme fp8 = Scheme::parse("fp8");
  fp8.input_rounding = InputRounding::fp8_static;
  EXPECT_EQ(Quantizer(dense.matrix(), fp8, {.input_magnitude = 449}).weights().input_scale, 2);
}

TEST(Quantizer, RefusesOperandsThatDoNotFit) {
  const DenseSample dense(DType::bf16, 16, 256);
  const auto floats = [](std::int64_t rows, std::int64_t columns) {
    return Tensor(DType::f32, rows, columns);
  };
  EXPECT_THAT([&] { Quantizer(dense.matrix(), {}, {floats(1, 255).view()}); },
              throws_error("the importance"));
  EXPECT_THAT([&] { Quantizer(dense.matrix(), {}, {.input_magnitude = -1}); }, throws_error("not negative"));
  Quantizer quantizer(dense.matrix(), {});
  const auto round = [&](std::int64_t steps, std::int64_t rows, const ConstMatrix& feedback) {
    quantizer.round(Tensor(DType::int32, 1, steps).view(), floats(16, steps).view(), feedback,
                    floats(rows, steps).view());
  };
  EXPECT_THAT([&] { round(129, 16, floats(129, 129).view()); }, throws_error("the most is 128"));
  EXPECT_THAT([&] { round(8, 15, floats(8, 8).view()); }, throws_error("the matrix of errors"));
  EXPECT_THAT([&] { round(8, 16, floats(8, 8).view().transposed()); }, throws_error("contiguous rows"));
}

/// Were they wrong, devices could choose different grids.
TEST(ErrorEstimates, BoundTheExactError) {
  constexpr int size = 301;
  const DenseSample dense = awkward_sample(DType::f32, size);
  std::vector<float> importance(size);
  for (int input = 0; input < size; ++input) importance[input] = std::ldexp(1.0F, -(input * 7 % 40));
  for (const Scheme& scheme : every_scheme()) {
    const detail::GridRule rule{scheme, DType::f32};
    const int count = scheme.group_size == Scheme::whole_row ? size : scheme.group_size;
    for (std::int64_t row = 0; row < 2 * dense.matrix().rows; ++row) {
      const detail::DenseGroup<float> weights{dense.matrix().data, row / 2 * size, 1, count,
                                              row % 2 == 0 ? nullptr : importance.data()};
      const detail::Range range = range_of(weights);
      std::array<detail::Grid, detail::ErrorEstimates::grids> grids{};
      for (int trial = 0; trial < std::ssize(grids); ++trial) {
        const float share = 1 - 0.08F * static_cast<float>(trial);
        grids[trial] = rule.covering({range.low * share, range.high * share});
      }
      const detail::ErrorEstimates estimates(weights, grids, rule);
      for (int trial = 0; trial < std::ssize(grids); ++trial) {
        const double exact = detail::exact_error(weights, grids[trial], rule.max_code());
        const detail::ErrorBounds bounds = estimates.bounds(trial, grids[trial]);
        ASSERT_FALSE(exact < bounds.least || exact > bounds.most)
            << describe(scheme, DType::f32) << ", row " << row / 2 << ", grid " << trial;
      }
    }
  }
}

}  // namespace
}  // namespace garfish::testing
