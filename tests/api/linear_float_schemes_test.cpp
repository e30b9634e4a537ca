// Every tactic gives the defined result for FP8 and FP4 weights, and for rounded activations.

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "core/float8.hpp"
#include "core/random.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

class FloatSchemes : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(FloatSchemes);

/// Each tactic of a layer whose output is `value_at(token, channel)`, exactly.
void expect_exactly(const Weights& weights, const Tensor& x, const ValueAt& value_at) {
  const ConstMatrix input = x.view();
  const std::vector<float> expected =
      values_of(Tensor(input.dtype, input.rows, weights.outputs(), value_at).view());
  for (const Linear& layer : all_tactics(weights, input.dtype, input.device))
    ASSERT_EQ(outputs_of(layer, input), expected)
        << layer.spec().description() << ", " << layer.tactic(1).name();
}

float identity(std::int64_t row, std::int64_t column) {
  return row == column ? 1 : 0;
}

float e4m3_value(std::int64_t code) {
  const detail::E4m3 number{static_cast<std::uint8_t>(code)};
  return number.is_nan() ? 0 : number.to_float();
}

float e2m1_value(std::int64_t code) {
  return detail::E2m1{static_cast<std::uint8_t>(code % 16)}.to_float();
}

TEST_P(FloatSchemes, AreWithinTheBound) {
  for (LayerSpec spec : float_schemes(152, 1100)) {
    spec.has_bias = true;
    expect_all_tactics_right(random_weights(spec), spec.activation_dtype, device(), {19}, 0.75F);
  }
}

TEST_P(FloatSchemes, AreWithinTheBoundForRandomProblems) {
  std::mt19937 random(2027);
  const auto up_to = [&](int most) { return static_cast<int>(random() % most) + 1; };
  for (LayerSpec spec : float_schemes(1, 1)) {
    spec.outputs = up_to(1 << up_to(9));
    spec.inputs = up_to(64 << up_to(5));
    spec.has_bias = random() % 2 == 0;
    spec.has_pre_scale = random() % 2 == 0;
    spec.has_channel_scale = random() % 2 == 0;
    spec.pre_scale_dtype = random() % 4 == 0 ? DType::f32 : spec.activation_dtype;
    spec.order_length = random() % 3 == 0 ? spec.inputs + up_to(200) : 0;
    expect_all_tactics_right(random_weights(spec, random()), spec.activation_dtype, device(),
                             {up_to(device().is_cuda() ? 600 : 40)}, -1.5F);
  }
}

TEST_P(FloatSchemes, EveryFp8WeightConvertsExactly) {
  const ValueAt code = [](auto channel, auto input) { return e4m3_value(channel * 17 + input); };
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const InputRounding rounding : {InputRounding::none, InputRounding::fp8_static}) {
      const Scheme scheme{WeightType::fp8, 128, ZeroKind::symmetric, rounding};
      expect_exactly(weights_of(scheme, 16, 256, code, constant(0.5F)),
                     Tensor(dtype, 256, 256, identity, device()),
                     [&](auto token, auto channel) { return code(channel, token) / 2; });
    }
  }
}

TEST_P(FloatSchemes, EveryFp4WeightConvertsExactlyWithEveryScale) {
  const ValueAt code = [](auto channel, auto input) { return e2m1_value(channel + input); };
  const ValueAt any_e4m3 = [](auto channel, auto group) { return e4m3_value((channel * 8 + group) % 128); };
  const ValueAt power = [](auto channel, auto group) {
    return std::ldexp(1.0F, static_cast<int>(channel % 8 - group * 4));
  };
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Tensor x(dtype, 128, 128, identity, device());
    expect_exactly(
        weights_of(Scheme::parse("nvfp4a16"), 32, 128, code, any_e4m3), x,
        [&](auto token, auto channel) { return code(channel, token) * any_e4m3(channel, token / 16); });
    expect_exactly(
        weights_of(Scheme::parse("mxfp4a16"), 32, 128, code, power), x,
        [&](auto token, auto channel) { return code(channel, token) * power(channel, token / 32); });
  }
}

TEST_P(FloatSchemes, EveryIntegerConvertsExactlyWithEveryZeroPoint) {
  const ValueAt level = [](auto channel, auto input) { return (channel * 3 + input) % 16 - 8; };
  Weights weights = weights_of({.input_rounding = InputRounding::fp8_static}, 16, 128, level, constant(1));
  weights.scheme.zero_kind = ZeroKind::point;
  set_part(weights, &Weights::zeros, {DType::int8, 16, 1, [](auto channel, auto) { return channel - 8; }});
  expect_exactly(weights, Tensor(DType::bf16, 128, 128, identity, device()), [&](auto token, auto channel) {
    return level(channel, token) - static_cast<float>(channel - 8);
  });
}

TEST_P(FloatSchemes, Mxfp4ScalesMayPassTheRangeOfHalves) {
  const Tensor x(DType::f16, 2, 128, constant(1), device());
  for (const float scale : {0x1p-100F, 0x1p-30F, 0x1p30F, 0x1p100F}) {
    expect_every_output(weights_of(Scheme::parse("mxfp4a16"), 16, 128, constant(-6), constant(scale)), x,
                        -768, 1 / scale);
  }
}

TEST_P(FloatSchemes, ScalesMayBeNegative) {
  const ValueAt scales = [](auto, auto group) { return group == 0 ? 0.5F : -0.25F; };
  for (const LayerSpec& spec : float_schemes(16, 256)) {
    if (spec.scheme.group_size != 128) continue;
    Scheme scheme = spec.scheme;
    scheme.zero_kind = ZeroKind::symmetric;
    expect_every_output(weights_of(scheme, 16, 256, constant(1), scales),
                        Tensor(spec.activation_dtype, 3, 256, constant(1), device()), 32);
  }
}

TEST_P(FloatSchemes, ANanWeightSpoilsJustItsOutput) {
  const ValueAt code = [](auto channel, auto input) {
    return channel == 1 && input == 77 ? std::nanf("") : 1;
  };
  for (const char* name : {"fp8", "fp8a16"}) {
    const Tensor x(DType::bf16, 1, 128, constant(1), device());
    for (const Linear& layer :
         all_tactics(weights_of(Scheme::parse(name), 3, 128, code, constant(1)), DType::bf16, device()))
      ASSERT_THAT(outputs_of(layer, x.view()), ::testing::ElementsAre(128, ::testing::IsNan(), 128));
  }
}

TEST_P(FloatSchemes, ZeroBlocksGiveTheBias) {
  const ValueAt input = [](auto token, auto column) {
    return token == 0 || column < 128 ? 0 : detail::random_normal(1, column);
  };
  for (const LayerSpec& spec : float_schemes(16, 256)) {
    Weights weights = random_weights(spec);
    const std::vector<float> scales = values_of(weights.scales);
    const std::int64_t groups = weights.scales.columns;
    set_part(weights, &Weights::scales,
             {spec.scale_dtype, weights.scales.rows, groups,
              [&](auto row, auto group) { return group == 1 ? 0 : scales[row * groups + group]; }});
    set_part(weights, &Weights::bias, {DType::f32, 1, 16, constant(2.5F)});
    const Tensor x(spec.activation_dtype, 2, 256, input, device());
    for (const Linear& layer : all_tactics(weights, spec.activation_dtype, device())) {
      const std::vector<float> y = outputs_of(layer, x.view());
      ASSERT_THAT(std::vector(y.begin(), y.begin() + 16), ::testing::Each(2.5F)) << spec.description();
      ASSERT_TRUE(std::ranges::all_of(y, [](float value) { return std::isfinite(value); }))
          << spec.description();
    }
  }
}

TEST_P(FloatSchemes, NanRowsLeaveTheOthersAlone) {
  constexpr std::int64_t outputs = 16;
  const auto padded_with = [&](DType dtype, float padding) {
    const ValueAt input = [=](auto token, auto column) {
      return token < 3 || (token == 3 && column != 5) ? detail::random_normal(token, column) : padding;
    };
    return Tensor(dtype, 8, 300, input, device());
  };
  for (const LayerSpec& spec : float_schemes(outputs, 300)) {
    const Tensor zeros = padded_with(spec.activation_dtype, 0);
    const Tensor nans = padded_with(spec.activation_dtype, std::nanf(""));
    for (const Linear& layer : all_tactics(random_weights(spec), spec.activation_dtype, device())) {
      const std::vector<float> clean = outputs_of(layer, zeros.view());
      const std::vector<float> y = outputs_of(layer, nans.view());
      ASSERT_TRUE(std::equal(y.begin(), y.begin() + 3 * outputs, clean.begin())) << spec.description();
      ASSERT_THAT(std::vector(y.begin() + 3 * outputs, y.end()), ::testing::Each(::testing::IsNan()))
          << spec.description() << ", " << layer.tactic(1).name();
    }
  }
}

/// The layer is the identity, so its outputs are the rounded activations.
TEST_P(FloatSchemes, EveryHalfIsRoundedToFp8AsDefined) {
  const ValueAt half = [](auto token, auto column) {
    const float value = detail::Half{static_cast<std::uint16_t>(token * 128 + column)}.to_float();
    return std::isnan(value) ? 0 : value;
  };
  for (const WeightType type : {WeightType::int4, WeightType::fp8}) {
    Weights weights = weights_of({type, 128, ZeroKind::symmetric, InputRounding::fp8_static}, 128, 128,
                                 identity, constant(1));
    weights.input_scale = 3;
    const Tensor x(DType::f16, 512, 128, half, device());
    expect_exactly(weights, x, [&](auto token, auto column) {
      return detail::E4m3::from(half(token, column) / 3).to_float() * 3;
    });
  }
}

TEST_P(FloatSchemes, Nvfp4RoundsEachSixteenActivations) {
  // The largest gives the scale 2, with which 0.5, 2.5, 5 and 7 are ties.
  constexpr float given[] = {12, 0.5F, 0.75F, -2.5F, 5, 7, 10.5F, -1.5F};
  constexpr float rounded[] = {12, 0, 1, -2, 4, 8, 12, -2};
  Weights weights = weights_of(Scheme::parse("nvfp4"), 32, 32, identity, constant(1));
  weights.input_scale = 0.25F;
  const auto in_two_groups = [](const float* values) {
    return [values](auto, auto column) { return values[column % 8] * (column < 16 ? 1.0F : 0.125F); };
  };
  for (const DType dtype : {DType::f16, DType::bf16})
    expect_exactly(weights, Tensor(dtype, 2, 32, in_two_groups(given), device()), in_two_groups(rounded));
}

}  // namespace
}  // namespace garfish::testing
