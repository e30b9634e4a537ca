#include "garfish/norm.hpp"

#include <gmock/gmock.h>

#include <cmath>

#include "garfish/error.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Norms : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(Norms);

TEST_P(Norms, MatchFloat64InPlaceAtEveryLength) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    for (const std::int64_t columns :
         {1, 7, 8, 264, 1032, 4096, 5120, 8192, 8200, 16384, 16392, 32767, 32768}) {
      const Tensor x = Tensor::random(dtype, 3, columns, device());
      const Tensor sum = Tensor::random(dtype, 3, columns, device(), 2);
      const Tensor weight = Tensor::random(dtype, 1, columns, device(), 3);
      const RmsNorm norm{weight.view(), 1e-5F, static_cast<float>(columns % 2)};
      const std::vector<float> sums = sums_of(x.view(), sum.view());
      rms_norm(x.view(), norm, x.view(), nullptr, sum.view(), sum.view());
      ASSERT_TRUE(are_identical(values_of(sum.view()), sums)) << name(dtype) << ", " << columns;
      ASSERT_TRUE(is_norm_of(x.view(), sum.view(), norm)) << name(dtype) << ", " << columns;
    }
  }
}

/// On Hopper these take a cluster with one run a thread, one with two, a single block, and the general
/// source.
TEST_P(Norms, GiveARowTheSameBitsInAnyBatchAndAtAnyAddress) {
  constexpr std::int64_t columns = 4096;
  const Tensor weight = Tensor::random(DType::bf16, 1, columns, device(), 3);
  const Tensor y(DType::bf16, 200, columns, device());
  const auto first_rows = [&](std::int64_t tokens, std::int64_t offset) {
    const Tensor room(DType::bf16, tokens, columns + 8, device());
    const Matrix x = room.view().column_range(offset, columns);
    fill_random(x, 3, 1);
    rms_norm(x, {weight.view()}, y.view().row_range(0, tokens));
    return values_of(y.view().row_range(0, 30));
  };
  const std::vector<float> expected = first_rows(30, 0);
  for (const auto& [tokens, offset] : {std::pair{60, 0}, {200, 0}, {30, 1}})
    EXPECT_TRUE(are_identical(first_rows(tokens, offset), expected)) << tokens << " rows at " << offset;
}

TEST_P(Norms, KeepZerosAndLeaveNanInItsRow) {
  const Tensor x(
      DType::bf16, 2, 512, [](auto row, auto column) { return row == 1 && column == 9 ? NAN : 0; }, device());
  rms_norm(x.view(), {Tensor(DType::bf16, 1, 512, constant(1), device()).view()}, x.view());
  EXPECT_THAT(values_of(x.view().row_range(0, 1)), Each(0));
  EXPECT_THAT(values_of(x.view().row_range(1, 1)), Each(::testing::IsNan()));
}

void expect_bits_of_separate_calls(const Linear& layer, std::int64_t tokens) {
  const LayerSpec& spec = layer.spec();
  const DType dtype = spec.activation_dtype;
  const Device device = layer.device();
  const Tensor x = Tensor::random(dtype, tokens, spec.inputs, device);
  const Tensor residual = Tensor::random(dtype, tokens, spec.inputs, device, 2);
  const Tensor weight = Tensor::random(dtype, 1, spec.inputs, device, 3);
  const Tensor sum(dtype, tokens, spec.inputs, device);
  const Tensor normed(dtype, tokens, spec.inputs, device);
  const Tensor y(dtype, tokens, spec.outputs, device);
  const RmsNorm norm{weight.view()};
  rms_norm(x.view(), norm, normed.view(), nullptr, residual.view(), sum.view());
  run(layer, x.view(), y.view(),
      {.norm = norm, .input_residual = residual.view(), .input_sum = residual.view()});
  EXPECT_TRUE(are_identical(values_of(y.view()), outputs_of(layer, normed.view())))
      << spec.description() << ", " << tokens << " rows, " << layer.tactic(tokens).name();
  EXPECT_EQ(bytes_of(residual.buffer()), bytes_of(sum.buffer()));
}

TEST_P(Norms, InALayerGiveTheBitsOfSeparateCalls) {
  const std::int64_t inputs = device().is_cuda() ? 2056 : 264;
  std::vector<LayerSpec> specs = float_schemes(16, inputs);
  specs.push_back(
      {.scheme = {}, .outputs = 16, .inputs = inputs, .has_pre_scale = true, .pre_scale_dtype = DType::bf16});
  specs.push_back({.scheme = Scheme::parse("w4a8"),
                   .outputs = 16,
                   .inputs = inputs,
                   .has_pre_scale = true,
                   .order_length = inputs + 30});
  specs.push_back({Scheme::parse("f32"), 16, inputs, DType::f32, DType::f32, true});
  for (const LayerSpec& spec : specs) {
    const Linear layer(random_weights(spec), spec.activation_dtype, device());
    expect_bits_of_separate_calls(layer, 3);
    // The tactic for many tokens takes FP8 where the one for few may not.
    for (const std::int64_t tokens : {3, 50, 140})
      expect_bits_of_separate_calls(layer.with_tactic(layer.tactic(4096)), tokens);
  }
}

TEST(NormOperands, RefuseRowsPastTheLimitAndOverlaps) {
  const Tensor rows(DType::bf16, 4, max_norm_columns + 1);
  const auto refuses = [](const auto& attempt, const char* words) {
    EXPECT_THAT(attempt, ThrowsMessage<Error>(HasSubstr(words)));
  };
  const Matrix all = rows.view();
  refuses([&] { rms_norm(all.row_range(0, 1), {all.row_range(1, 1)}, all.row_range(2, 1)); },
          "from 1 to 32768");
  const Matrix some = all.column_range(0, 8);
  const RmsNorm norm{some.row_range(3, 1)};
  refuses([&] { rms_norm(some.row_range(0, 2), norm, some.row_range(1, 2)); }, "x and y overlap");
  refuses([&] { rms_norm(some.row_range(0, 1), norm, some.row_range(1, 1), nullptr, some.row_range(2, 1)); },
          "sum is [0, 0]");
  refuses([&] { return all.row_range(3, 2); }, "cannot view 2 rows or columns from 3 on, since there are 4");
  refuses([&] { return Matrix(all.data, DType::uint4, {2, 8}).column_range(1, 2); }, "inside a byte");
}

}  // namespace
}  // namespace garfish::testing
