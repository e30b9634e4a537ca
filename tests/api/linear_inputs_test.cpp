// What happens to activations before the product: an order, a pre-scale, rounding done by the caller.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "core/random.hpp"
#include "diagnostics/output_check.hpp"
#include "support/environment.hpp"
#include "support/input_scales.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class LinearInputs : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(LinearInputs);

TEST_P(LinearInputs, AnOrderDecidesTheGroups) {
  Weights weights =
      weights_of({.group_size = 16}, 1, 3, [](auto, auto input) { return input + 1; }, constant(0));
  set_part(weights, &Weights::input_order, {DType::int32, 1, 18, [](auto, auto position) {
                                              const auto in_first_group = position == 3 ? 2 : -1;
                                              return position < 16 ? in_first_group : position - 16;
                                            }});
  set_part(weights, &Weights::scales,
           {DType::f32, 1, 2, [](auto, auto group) { return group == 0 ? 16 : 1; }});
  const ValueAt input = [](auto, auto column) { return column == 0 ? 8 : 1; };
  expect_every_output(weights, Tensor(DType::f16, 2, 3, input, device()), 8 * 1 + 2 + 3 * 16);
}

TEST_P(LinearInputs, OrderedLayersAreWithinTheBound) {
  // The second is too long for a block to hold a row.
  for (const auto& [inputs, length] : {std::pair{1024, 1024}, {40'000, 40'016}, {333, 700}}) {
    const LayerSpec spec{.scheme = {.zero_kind = ZeroKind::point},
                         .outputs = 24,
                         .inputs = inputs,
                         .has_pre_scale = inputs != 1024,
                         .order_length = length};
    expect_all_tactics_right(random_weights(spec), DType::bf16, device(), {1, inputs < 2000 ? 300 : 3});
  }
}

TEST_P(LinearInputs, PreScaledLayersAreWithinTheBound) {
  for (LayerSpec spec : all_schemes(40, 1000, {32, 128})) {
    spec.has_pre_scale = true;
    spec.pre_scale_dtype = spec.activation_dtype;
    expect_all_tactics_right(random_weights(spec), spec.activation_dtype, device(), {1, 13});
  }
}

TEST_P(LinearInputs, WideRowsAreRoundedAsOne) {
  const LayerSpec spec{Scheme::parse("w4a8"), 16, 70'000};
  expect_all_tactics_right(random_weights(spec), DType::bf16, device(), {2});
}

/// On Hopper, aligned rows take a lean kernel where there is one, and others take the general one.
void expect_same_bits_unaligned(const LayerSpec& spec, std::int64_t tokens, Device device) {
  const ValueAt input = [](auto token, auto column) {
    if (token == 1) return 0.0F;
    if (token == 2 && column == 0) return std::nanf("");
    if (token == 3 && column == 9) return std::numeric_limits<float>::infinity();
    return detail::random_normal(token, column) / static_cast<float>(1 + token % 7);
  };
  const Tensor aligned(spec.activation_dtype, tokens, spec.inputs, input, device);
  const Tensor shifted(
      spec.activation_dtype, tokens, spec.inputs + 1,
      [&](auto token, auto column) { return input(token, column - 1); }, device);
  for (const Linear& layer : all_tactics(random_weights(spec), spec.activation_dtype, device)) {
    ASSERT_TRUE(
        are_identical(outputs_of(layer, aligned.view()), outputs_of(layer, shifted.columns(1, spec.inputs))))
        << spec.description() << ", " << tokens << " rows, " << layer.tactic(1).name();
  }
}

/// Gathered from global memory, from shared memory in slices, and in several turns.
TEST_P(LinearInputs, AlignmentDoesNotChangeWhatAnOrderGives) {
  for (const auto& [inputs, length, tokens] : {std::tuple{1096, 1130, 5}, {4096, 4096, 40}, {8200, 8300, 70}})
    expect_same_bits_unaligned({.scheme = {}, .outputs = 3, .inputs = inputs, .order_length = length}, tokens,
                               device());
}

TEST_P(LinearInputs, AlignmentDoesNotChangeHowTokensAreRounded) {
  for (const char* name : {"w4a8", "fp8"}) {
    expect_same_bits_unaligned({Scheme::parse(name), 3, 1040, DType::f16}, 5, device());
    expect_same_bits_unaligned({Scheme::parse(name), 3, 4112}, 40, device());
  }
}

enum class ScaleOrder { by_token, by_group, swizzled };

void expect_rounded_input_right(const LayerSpec& spec, std::int64_t tokens, ScaleOrder order, Device device) {
  const bool swizzled = order == ScaleOrder::swizzled;
  const InputRounding rounding = spec.scheme.input_rounding;
  const Weights weights = random_weights(spec).to(device);
  const Tensor x(
      rounding == InputRounding::nvfp4 ? DType::e2m1 : DType::e4m3, tokens, spec.inputs,
      [](auto row, auto column) { return 3 * detail::random_normal(row, column); }, device);
  const InputScales scales(spec, tokens, swizzled, device);
  ForwardOptions options{.alpha = 0.25F, .input_scales = scales.view(), .swizzled_scales = swizzled};
  if (order == ScaleOrder::by_group) {
    options.input_scales.row_stride = 1;
    options.input_scales.column_stride = tokens;
  }
  const Tensor y(spec.activation_dtype, tokens, spec.outputs, device);
  const detail::OutputCheck check(weights, x.view(), options, spec.activation_dtype, spec.activation_dtype,
                                  every_output);
  for (const Linear& layer : all_tactics(weights, spec.activation_dtype, device)) {
    poison(y.buffer());
    run(layer, x.view(), y.view(), options);
    ASSERT_TRUE(passed(check(y.view()))) << spec.description() << ", " << layer.tactic(1).name();
  }
}

TEST_P(LinearInputs, MayComeRounded) {
  for (LayerSpec spec : float_schemes(24, 400)) {
    if (spec.scheme.input_rounding == InputRounding::none) continue;
    // Rows of 333 are not aligned, and those of FP4 start inside a byte.
    if (spec.activation_dtype == DType::f16) spec.inputs = 333;
    expect_rounded_input_right(spec, 21, ScaleOrder::by_token, device());
    if (spec.scheme.input_rounding == InputRounding::nvfp4)
      expect_rounded_input_right(spec, 130, ScaleOrder::swizzled, device());
    if (!detail::has_fp8_groups(spec.scheme.input_rounding)) continue;
    // FP8 kernels read these in place if the tokens are a multiple of four.
    for (const int tokens : {21, 84})
      expect_rounded_input_right(spec, tokens, ScaleOrder::by_group, device());
  }
}

TEST_P(LinearInputs, AlphaMayBeOnTheDevice) {
  const Tensor alpha(DType::f32, 1, 1, constant(-0.375F), device());
  for (const char* name : {"w4a16", "w4a8", "fp8", "bf16"}) {
    const Weights weights =
        random_weights({.scheme = Scheme::parse(name), .outputs = 24, .inputs = 256, .has_bias = true})
            .to(device());
    const Tensor x = Tensor::random(DType::bf16, 19, 256, device());
    const Tensor y(DType::bf16, 19, 24, device());
    const detail::OutputCheck check(weights, x.view(), -0.375F, every_output);
    for (const Linear& layer : all_tactics(weights, DType::bf16, device())) {
      poison(y.buffer());
      run(layer, x.view(), y.view(),
          {.alpha = 7, .device_alpha = static_cast<const float*>(alpha.view().data)});
      ASSERT_TRUE(passed(check(y.view()))) << name << ", " << layer.tactic(1).name();
    }
  }
}

TEST(LinearInputErrors, NameWhatIsWrongWithAnOrder) {
  const auto refuses = [](const std::vector<float>& order, const std::string& words) {
    Weights weights = weights_of({}, 1, 3, constant(1), constant(1));
    set_part(weights, &Weights::input_order,
             {DType::int32, 1, std::ssize(order), [&](auto, auto position) { return order[position]; }});
    EXPECT_THAT([&] { Linear(weights, DType::f16, Device::cpu()); }, ThrowsMessage<Error>(HasSubstr(words)));
  };
  refuses({0, 1}, "has 2 entries");
  refuses({0, 1, 1}, "input 1 twice");
  refuses({0, 1, 3}, "has 3 at 2");
  refuses({0, -1, 2, -1}, "lacks 1 of the inputs");
}

TEST(LinearInputErrors, NameWhatIsWrongWithARoundedInput) {
  const Tensor x(DType::e4m3, 2, 256, constant(1));
  const Tensor y(DType::bf16, 2, 8);
  const Tensor scales(DType::f32, 2, 2, constant(1));
  const auto refuses = [&](const LayerSpec& spec, const ForwardOptions& options, const std::string& words) {
    const Linear layer(random_weights(spec), DType::bf16, Device::cpu());
    EXPECT_THAT([&] { run(layer, x.view(), y.view(), options); }, ThrowsMessage<Error>(HasSubstr(words)));
  };
  refuses({Scheme::parse("w4a16"), 8, 256}, {}, "x is e4m3 but must be bf16");
  refuses({Scheme::parse("w4a8"), 8, 256}, {}, "input_scales is [0, 0] but must be [2, 1]");
  refuses({Scheme::parse("w4a8"), 8, 256}, {.input_scales = scales.view()}, "must be [2, 1]");
  refuses({Scheme::parse("nvfp4"), 8, 256, DType::bf16, DType::e4m3}, {}, "must be e2m1");
  refuses({Scheme::parse("w4a8"), 8, 256, DType::bf16, DType::bf16, true}, {}, "with a pre-scale");
}

}  // namespace
}  // namespace garfish::testing
