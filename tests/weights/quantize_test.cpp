#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/environment.hpp"
#include "weights/dense_sample.hpp"
#include "weights/view.hpp"

// What the quantizer's results mean. quantize_devices_test.cpp carries that over to the GPU.

namespace garfish::testing {
namespace {

using detail::WeightsView;

int level_at(const WeightsView& weights, std::int64_t output, std::int64_t input) {
  return weights.code(output, input) - weights.zero_point(output, weights.group_of(input));
}

double error_at(const DenseSample& dense, const WeightsView& weights, std::int64_t output,
                std::int64_t input) {
  const std::int64_t group = weights.group_of(input);
  return level_at(weights, output, input) * double{weights.scale(output, group)} +
         weights.offset(output, group) - dense.at(output, input);
}

/// For each group.
std::vector<double> squared_errors(const DenseSample& dense, const Scheme& scheme, QuantizeMethod method) {
  const Weights result = quantize(dense.matrix(), scheme, method);
  const WeightsView weights(result);
  detail::check_group_values(weights);
  std::vector<double> sums(weights.outputs() * weights.groups());
  for (std::int64_t output = 0; output < weights.outputs(); ++output) {
    for (std::int64_t input = 0; input < weights.inputs(); ++input) {
      sums[output * weights.groups() + weights.group_of(input)] +=
          std::pow(error_at(dense, weights, output, input), 2);
    }
  }
  return sums;
}

TEST(Quantize, AbsmaxFollowsItsFormula) {
  for (const DType dtype : float_types) {
    const DenseSample dense = awkward_sample(dtype, 301);
    for (const Scheme& scheme : every_scheme()) {
      if (scheme.zero_kind != ZeroKind::symmetric) continue;
      SCOPED_TRACE(describe(scheme, dtype));
      const Weights result = quantize(dense.matrix(), scheme, QuantizeMethod::absmax);
      const WeightsView weights(result);
      const auto top = static_cast<float>(weights.middle_code() - 1);
      for (std::int64_t output = 0; output < weights.outputs(); ++output) {
        std::vector<float> scales(weights.groups());
        for (std::int64_t input = 0; input < weights.inputs(); ++input) {
          float& scale = scales[weights.group_of(input)];
          scale = std::max(scale, std::fabs(dense.at(output, input)) / top);
        }
        for (std::int64_t input = 0; input < weights.inputs(); ++input) {
          const float scale = scales[weights.group_of(input)];
          const float level = scale == 0 ? 0 : std::round(dense.at(output, input) / scale);
          ASSERT_EQ(level_at(weights, output, input), std::clamp(level, -top - 1, top))
              << output << ", " << input;
          ASSERT_EQ(weights.scale(output, weights.group_of(input)), detail::round_to(dtype, scale));
        }
      }
    }
  }
}

TEST(Quantize, MinmaxComesWithinHalfAStepOfEveryWeight) {
  // f32 rounds the quotient, by up to 2^-16 of a step, and cannot hold a step below its least subnormal.
  constexpr double half_step = 0.5 + 0x1p-14;
  constexpr double underflow = 0x1p-141;
  for (const DType dtype : float_types) {
    const DenseSample dense = awkward_sample(dtype, 301);
    for (const Scheme& scheme : every_scheme()) {
      if (scheme.zero_kind == ZeroKind::symmetric) continue;
      SCOPED_TRACE(describe(scheme, dtype));
      const Weights result = quantize(dense.matrix(), scheme, QuantizeMethod::minmax);
      const WeightsView weights(result);
      detail::check_group_values(weights);
      for (std::int64_t output = 0; output < weights.outputs(); ++output) {
        for (std::int64_t input = 0; input < weights.inputs(); ++input) {
          ASSERT_LE(std::fabs(error_at(dense, weights, output, input)),
                    half_step * weights.scale(output, weights.group_of(input)) + underflow)
              << output << ", " << input;
        }
      }
    }
  }
}

TEST(Quantize, MinmaxFindsAGridThatFitsExactly) {
  const DenseSample dense(DType::bf16, 1, 16);
  for (int input = 0; input < 16; ++input) dense.set(0, input, static_cast<float>(input - 3) / 4);
  for (const ZeroKind kind : {ZeroKind::point, ZeroKind::offset}) {
    const Weights result = quantize(dense.matrix(), {.zero_kind = kind}, QuantizeMethod::minmax);
    const WeightsView weights(result);
    EXPECT_EQ(bytes_of(result.codes), "\x10\x32\x54\x76\x98\xBA\xDC\xFE");
    EXPECT_EQ(weights.scale(0, 0), 0.25);
    EXPECT_EQ(weights.zero_point(0, 0), kind == ZeroKind::point ? 3 : 8);
    EXPECT_EQ(weights.offset(0, 0), kind == ZeroKind::point ? 0 : 1.25);
  }
}

TEST(Quantize, SearchIsNeverWorseInAnyGroup) {
  for (const DType dtype : float_types) {
    const DenseSample dense = awkward_sample(dtype, 301);
    for (const Scheme& scheme : every_scheme()) {
      EXPECT_THAT(
          squared_errors(dense, scheme, QuantizeMethod::search),
          ::testing::Pointwise(::testing::Le(), squared_errors(dense, scheme, unclipped_method(scheme))))
          << describe(scheme, dtype);
    }
  }
}

TEST(Quantize, SearchLowersTheErrorOfGaussianWeights) {
  const DenseSample dense(DType::bf16, 16, 1024);
  for (const Scheme& scheme : every_scheme()) {
    const auto total = [&](QuantizeMethod method) {
      const std::vector<double> sums = squared_errors(dense, scheme, method);
      return std::accumulate(sums.begin(), sums.end(), 0.0);
    };
    const double share = scheme.weight_type == WeightType::int4 ? 0.95 : 1;
    EXPECT_LT(total(QuantizeMethod::search), share * total(unclipped_method(scheme)))
        << describe(scheme, DType::bf16);
  }
}

TEST(Quantize, PadsRowsWithZeroBits) {
  const DenseSample dense(DType::f32, 2, 1);
  dense.set(0, 0, 3);
  dense.set(1, 0, -3);
  EXPECT_EQ(bytes_of(quantize(dense.matrix(), {}, QuantizeMethod::absmax).codes),
            std::string("\x0F\0\0\0\x01\0\0\0", 8));
}

TEST(Quantize, RefusesWhatItCannotDo) {
  const DenseSample dense(DType::f16, 4, 32);
  const auto attempt = [](ConstMatrix matrix, Scheme scheme, QuantizeMethod method) {
    return [=] { quantize(matrix, scheme, method); };
  };
  constexpr QuantizeMethod absmax = QuantizeMethod::absmax;
  void* data = dense.matrix().data;
  EXPECT_THAT(attempt(dense.matrix(), {.zero_kind = ZeroKind::point}, absmax),
              throws_error("symmetric scheme"));
  EXPECT_THAT(attempt(dense.matrix(), {}, QuantizeMethod::minmax), throws_error("zero points or offsets"));
  EXPECT_THAT(attempt(dense.matrix(), {}, QuantizeMethod{9}), throws_error("unknown quantization method 9"));
  EXPECT_THAT(attempt(dense.matrix(), {.group_size = 48}, absmax), throws_error("group size 48"));
  EXPECT_THAT(attempt({data, DType::int8, {4, 32}}, {}, absmax), throws_error("must be f32, f16 or bf16"));
  EXPECT_THAT(attempt({data, DType::f16, {0, 32}}, {}, absmax), throws_error("0 outputs"));
  EXPECT_THAT(attempt({nullptr, DType::f16, {4, 32}}, {}, absmax), throws_error("is null"));
}

}  // namespace
}  // namespace garfish::testing
