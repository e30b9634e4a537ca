// w4a8-fast is stored as w4a8 is, and the judge tells both of its results from faults.

#include "support/fast_w4a8.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <iostream>

#include "core/random.hpp"
#include "diagnostics/output_check.hpp"
#include "garfish/quantize.hpp"
#include "garfish/shard.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr Scheme fast{.weight_type = WeightType::int4_fast, .input_rounding = InputRounding::fp8_static};

Weights as_w4a8(Weights weights) {
  weights.scheme.weight_type = WeightType::int4;
  return weights;
}

Verification judge(const Weights& weights, const Tensor& x, const Tensor& y) {
  return detail::OutputCheck(weights, x.view(), {}, x.view().dtype, y.view().dtype, every_output)(y.view());
}

Tensor emulated(const Weights& weights, const Tensor& x, DType output_dtype) {
  return with_short_sums(rounded_as_by_fast_kernel(weights, x.view().dtype), x, output_dtype);
}

/// Its seeds are not those of the weights, or some products would all be squares.
float normal(std::int64_t row, std::int64_t column) {
  return detail::random_normal(1000 + row, column);
}

float positive_normal(std::int64_t row, std::int64_t column) {
  return std::fabs(normal(row, column));
}

class FastW4a8 : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(FastW4a8);

TEST_P(FastW4a8, IsQuantizedAndPackedToTheBytesOfW4a8) {
  const Tensor dense = Tensor::random(DType::bf16, 32, 512, device());
  for (const ZeroKind zero_kind : {ZeroKind::symmetric, ZeroKind::point}) {
    const auto packed_as = [&](const char* name) {
      Scheme scheme = Scheme::parse(name);
      scheme.zero_kind = zero_kind;
      const Weights weights = quantize(dense.view(), scheme, QuantizeMethod::search);
      EXPECT_EQ(weights.scheme, scheme);
      const Buffer packed = poisoned_buffer(LayerSpec::of(weights, DType::bf16).packed_size(), device());
      pack(weights, DType::bf16, packed.bytes(), device());
      return bytes_of(packed);
    };
    EXPECT_TRUE(packed_as("w4a8-fast") == packed_as("w4a8"));
  }
}

TEST(FastW4a8Scheme, NeedsFp8Activations) {
  const LayerSpec spec{{WeightType::int4_fast}, 16, 128};
  EXPECT_THAT([&] { return spec.packed_size(); }, ThrowsMessage<Error>(HasSubstr("use w4a16")));
}

TEST(FastW4a8Scheme, DoesNotFuseWithW4a8) {
  const Weights weights = random_weights({fast, 16, 128});
  EXPECT_EQ(fuse(std::vector{weights, weights}).scheme.name(), "w4a8-fast");
  EXPECT_THAT(([&] { return fuse(std::vector{weights, as_w4a8(weights)}); }),
              ThrowsMessage<Error>(HasSubstr("weight types")));
}

/// One-hot rows read the weights out. Their scales spread so far that some become subnormal, and some zero.
TEST(FastW4a8Judge, ExpectsTheVeryWeightsThatTheKernelMakes) {
  constexpr std::int64_t inputs = 512;
  const ValueAt scale = [](auto output, auto group) {
    return std::ldexp(normal(output, group), static_cast<int>(-output * group / 3));
  };
  for (const DType dtype : {DType::f16, DType::bf16}) {
    Weights weights =
        random_weights({{fast.weight_type, 128, ZeroKind::point, fast.input_rounding}, 16, inputs});
    weights.input_scale = 1;
    set_part(weights, &Weights::scales, {DType::f32, 16, inputs / 128, scale});
    const Tensor x(dtype, 32, inputs, [](auto token, auto input) { return input == 16 * token ? 1 : 0; });
    EXPECT_EQ(judge(weights, x, emulated(weights, x, DType::f32)).relative_error, 0);
  }
}

TEST(FastW4a8Judge, PassesTheKernelOnlyAsW4a8Fast) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const std::int64_t inputs : {100, 1024, 16384}) {
      const Weights weights = random_weights({fast, 8, inputs, dtype, dtype});
      const Tensor x = Tensor::random(dtype, 4, inputs, Device::cpu());
      const Tensor y = emulated(weights, x, dtype);
      EXPECT_TRUE(passed(judge(weights, x, y))) << inputs;
      EXPECT_FALSE(judge(as_w4a8(weights), x, y).passed) << inputs;
    }
  }
}

TEST(FastW4a8Judge, PassesActivationsOfOneSign) {
  const Weights weights = sample_weights({fast, 8, 16384, DType::f16, DType::f16}, Device::cpu());
  const Tensor x(DType::f16, 4, weights.inputs(), positive_normal);
  EXPECT_TRUE(passed(judge(weights, x, emulated(weights, x, DType::f16))));
}

/// Every truncation then lowers the sum, which is no longer noise.
TEST(FastW4a8Judge, BoundsProductsOfOneSign) {
  const ValueAt level = [](auto output, auto input) { return 1 + (output + input) % 7; };
  for (const std::int64_t inputs : {128, 1024, 16384}) {
    Weights weights = weights_of(fast, 2, inputs, level, positive_normal);
    weights.input_scale = 0.01F;
    const Tensor x(DType::bf16, 2, inputs, positive_normal);
    EXPECT_LE(judge(weights, x, emulated(weights, x, DType::f32)).worst_error, 1) << inputs;
  }
}

TEST(FastW4a8Judge, FailsFaultsThatTheBoundCannotSee) {
  constexpr std::int64_t inputs = 16384;
  const Weights weights = sample_weights({fast, 8, inputs}, Device::cpu());
  const Weights rounded = rounded_as_by_fast_kernel(weights, DType::bf16);
  const Tensor x(DType::bf16, 4, inputs, normal);
  const auto expect_failure = [&](const char* fault, const ValueAt& faulty_x) {
    const Verification verdict =
        judge(weights, x, with_short_sums(rounded, Tensor(DType::bf16, 4, inputs, faulty_x), DType::bf16));
    EXPECT_LT(verdict.worst_error, 1) << fault;
    EXPECT_FALSE(verdict.passed) << fault;
  };
  ASSERT_TRUE(passed(judge(weights, x, with_short_sums(rounded, x, DType::bf16))));
  expect_failure("zeros", constant(0));
  expect_failure("neighbours swapped", [](auto token, auto input) { return normal(token, input ^ 1); });
  expect_failure("a tile left out",
                 [](auto token, auto input) { return input < 128 ? 0 : normal(token, input); });
}

/// Prints the figures of docs/numerics.md.
TEST(FastW4a8Judge, LongShortSumsAreNoNoisierThanDerived) {
  for (const std::int64_t inputs : {1024, 4096, 28672}) {
    const Weights weights = sample_weights({fast, 16, inputs}, Device::cpu());
    const Weights rounded = rounded_as_by_fast_kernel(weights, DType::bf16);
    const Tensor x(DType::bf16, 16, inputs, normal);
    const Tensor positive_x(DType::bf16, 16, inputs, positive_normal);
    const Tensor y = with_short_sums(rounded, x, DType::f32);
    const double noise = judge(rounded, x, y).relative_error;
    EXPECT_LE(noise, 0.6 * 0x1p-14 * std::sqrt(inputs));

    const std::vector<float> levels = values_of(rounded.codes);
    Weights positive = rounded;
    set_part(positive, &Weights::codes,
             {DType::e4m3, 1, inputs, [&](auto, auto k) { return std::fabs(levels[k]); }});
    positive.scales.rows = 1;
    const float sum = values_of(with_short_sums(positive, positive_x, DType::f32).view()).front();
    const Tensor exact_sum(DType::f32, 16, 1);
    run(Linear(positive, DType::bf16, Device::cpu()), positive_x.view(), exact_sum.view());
    std::cout << "K = " << inputs << ": weights and sums " << judge(as_w4a8(weights), x, y).relative_error
              << ", sums " << noise << ", sums of positive activations "
              << judge(rounded, positive_x, with_short_sums(rounded, positive_x, DType::f32)).relative_error
              << ", sums of positive products " << 1 - sum / values_of(exact_sum.view()).front() << '\n';
  }
}

}  // namespace
}  // namespace garfish::testing
