// A call reads and writes its operands and nothing else, wherever they lie.

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <thread>

#include "diagnostics/trial.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using ::testing::Each;
using ::testing::IsNan;

class LinearOperands : public DeviceTest {
 protected:
  static Weights weights(std::int64_t outputs, std::int64_t inputs) {
    return random_weights({.scheme = {}, .outputs = outputs, .inputs = inputs, .has_bias = true});
  }
};
GARFISH_ON_EACH_DEVICE(LinearOperands);

TEST_P(LinearOperands, StridedInputGivesWhatAContiguousCopyDoes) {
  for (const std::int64_t inputs : {512, 509}) {
    const Tensor contiguous = Tensor::random(DType::bf16, 33, inputs, device());
    const Tensor aligned(DType::bf16, 33, 576, device());
    const Tensor shifted(DType::bf16, 33, 576, device());
    const Tensor transposed(DType::bf16, inputs, 33, device());
    const std::array views{aligned.columns(0, inputs), shifted.columns(1, inputs),
                           transposed.view().transposed()};
    for (const Matrix& view : views) convert(contiguous.view(), view);

    for (const Linear& layer : all_tactics(weights(48, inputs), DType::bf16, device())) {
      const std::vector<float> expected = outputs_of(layer, contiguous.view());
      for (const Matrix& view : views) ASSERT_EQ(outputs_of(layer, view), expected) << layer.tactic(1).name();
    }
  }
}

TEST_P(LinearOperands, OneRowMayStandForMany) {
  const Linear layer(weights(16, 128), DType::bf16, device());
  const Tensor row = Tensor::random(DType::bf16, 1, 128, device());
  Matrix repeated = row.view().with_row_stride(0);
  repeated.rows = 40;
  const Tensor copied(DType::bf16, 40, 128, device());
  convert(repeated, copied.view());
  EXPECT_EQ(outputs_of(layer, repeated), outputs_of(layer, copied.view()));
}

TEST_P(LinearOperands, NothingIsWrittenBesideY) {
  const Tensor x = Tensor::random(DType::f16, 17, 1024, device());
  for (const auto [first, outputs, stride] : {std::array{0, 24, 48}, {1, 24, 48}, {2, 23, 48}, {0, 24, 49}}) {
    for (const Linear& layer : all_tactics(weights(outputs, 1024), DType::f16, device())) {
      const Tensor wide(DType::f16, 18, stride, device());
      Matrix y = wide.columns(first, outputs);
      y.rows = 17;
      run(layer, x.view(), y);
      ASSERT_EQ(values_of(y), outputs_of(layer, x.view())) << layer.tactic(1).name();
      const auto written =
          std::ranges::count_if(values_of(wide.view()), [](float value) { return !std::isnan(value); });
      ASSERT_EQ(written, 17 * outputs) << layer.tactic(1).name();
    }
  }
}

TEST_P(LinearOperands, XAndYMayBeColumnsOfOneBuffer) {
  const Linear layer(weights(32, 128), DType::bf16, device());
  const Tensor both = Tensor::random(DType::bf16, 5, 160, device());
  const std::vector<float> expected = outputs_of(layer, both.columns(32, 128));
  run(layer, both.columns(32, 128), both.columns(0, 32));
  EXPECT_EQ(values_of(both.columns(0, 32)), expected);
}

TEST_P(LinearOperands, LeadingDimensionsAreRows) {
  const Linear layer(weights(16, 128), DType::bf16, device());
  const Tensor x = Tensor::random(DType::bf16, 6, 128, device());
  const Tensor y(DType::bf16, 6, 16, device());
  run(layer, {x.view().data, DType::bf16, {2, 3, 128}, device()},
      {y.view().data, DType::bf16, {2, 3, 16}, device()});
  EXPECT_EQ(values_of(y.view()), outputs_of(layer, x.view()));
}

TEST_P(LinearOperands, NoRowsIsNoWork) {
  const Linear layer(weights(16, 2048), DType::bf16, device());
  const Tensor untouched(DType::bf16, 1, 16, device());
  EXPECT_EQ(layer.workspace_size(0), 0U);
  layer.forward({nullptr, DType::bf16, {0, 2048}}, {nullptr, DType::bf16, {0, 16}}, {});
  layer.forward({nullptr, DType::bf16, {2, 0, 2048}, device()},
                {untouched.view().data, DType::bf16, {2, 0, 16}, device()}, {});
  EXPECT_THAT(values_of(untouched.view()), Each(IsNan()));
  EXPECT_TRUE(verify(layer, layer.weights(), 0).passed);
}

TEST_P(LinearOperands, NanRowsLeaveTheOthersAlone) {
  const std::vector<float> values = values_of(Tensor::random(DType::bf16, 3, 1000, {}).view());
  const auto padded_with = [&](float padding) {
    return Tensor(
        DType::bf16, 8, 1000,
        [&](auto row, auto column) { return row < 3 ? values[row * 1000 + column] : padding; }, device());
  };
  const Tensor with_zeros = padded_with(0);
  const Tensor with_nan = padded_with(std::nanf(""));
  for (const Linear& layer : all_tactics(weights(32, 1000), DType::bf16, device())) {
    const std::vector<float> clean = outputs_of(layer, with_zeros.view());
    const std::vector<float> dirty = outputs_of(layer, with_nan.view());
    ASSERT_TRUE(std::equal(clean.begin(), clean.begin() + 96, dirty.begin())) << layer.tactic(1).name();
    ASSERT_THAT(std::vector(dirty.begin() + 96, dirty.end()), Each(IsNan()));
  }
}

TEST_P(LinearOperands, TheWorkspaceAskedForServesEverySmallerCall) {
  constexpr std::int64_t most_tokens = 65;
  constexpr std::size_t guard = 1001;
  const std::int64_t outputs = device().is_cuda() ? 2560 : 48;
  const Weights local =
      random_weights({.scheme = {}, .outputs = outputs, .inputs = 512, .has_pre_scale = true}).to(device());
  for (const bool portable : {false, true}) {
    const Linear layer(local, DType::bf16, device(), {.portable = portable});
    const std::size_t size = layer.workspace_size(most_tokens);
    const Buffer guarded = poisoned_buffer(size + 2 * guard, device());
    for (std::int64_t tokens = 1; tokens <= most_tokens; ++tokens) {
      const detail::Trial trial(local, DType::bf16, device(), tokens);
      trial.poison();
      layer.forward(trial.x(), trial.y(), guarded.bytes().subspan(guard, size));
      ASSERT_TRUE(passed(trial.judge())) << tokens << " rows";
    }
    const std::vector<std::byte> after = bytes_of(guarded);
    EXPECT_THAT(std::vector(after.begin(), after.begin() + guard), Each(std::byte{0xFF}));
    EXPECT_THAT(std::vector(after.end() - guard, after.end()), Each(std::byte{0xFF}));
  }
}

TEST_P(LinearOperands, ThreadsShareALayer) {
  const Linear layer(weights(256, 512), DType::bf16, device());
  const auto repeat = [&](std::int64_t tokens) {
    const Tensor x = Tensor::random(DType::bf16, tokens, 512, device());
    const std::vector<float> first = outputs_of(layer, x.view());
    for (int round = 0; round < 20; ++round) ASSERT_EQ(outputs_of(layer, x.view()), first);
  };
  const std::jthread few(repeat, 1);
  const std::jthread many(repeat, 40);
}

}  // namespace
}  // namespace garfish::testing
