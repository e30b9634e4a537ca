#include <gmock/gmock.h>

#include <limits>

#include "garfish/error.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

void expect_refusal(const std::function<void()>& call, const std::string& cause) {
  EXPECT_THAT(call, ::testing::ThrowsMessage<Error>(::testing::HasSubstr(cause)));
}

class LinearErrors : public DeviceTest {
 protected:
  static constexpr LayerSpec spec{.scheme = {}, .outputs = 16, .inputs = 256, .has_pre_scale = true};

  static void expect_weights_refused(const std::function<void(Weights&)>& spoil, const std::string& cause) {
    Weights weights = random_weights(spec);
    spoil(weights);
    expect_refusal([&] { Linear(weights, DType::bf16, device()); }, cause);
    expect_refusal([&] { Linear(weights.to(device()), DType::bf16, device()); }, cause);
    expect_refusal([&] { dequantize(weights, Tensor(DType::f32, spec.outputs, spec.inputs).view()); }, cause);
  }
};
GARFISH_ON_EACH_DEVICE(LinearErrors);

TEST_P(LinearErrors, WeightsMustFitTheirScheme) {
  expect_weights_refused([](Weights& weights) { weights = {}; }, "0 outputs");
  expect_weights_refused([](Weights& weights) { weights.scheme.group_size = 48; }, "group size 48");
  expect_weights_refused([](Weights& weights) { weights.scheme.group_size = 64; },
                         "scales is [16, 2] but must be [16, 4]");
  expect_weights_refused([](Weights& weights) { weights.scheme.weight_type = WeightType::int8; }, "8-bit");
  expect_weights_refused([](Weights& weights) { weights.scheme.zero_kind = ZeroKind::point; }, "zeros");
  expect_weights_refused([](Weights& weights) { weights.zeros = weights.scales; }, "symmetric");
  expect_weights_refused([](Weights& weights) { weights.bias = weights.pre_scale; }, "bias is [1, 256]");
  expect_weights_refused([](Weights& weights) { weights.scales.data = nullptr; }, "scales is null");
  expect_weights_refused([](Weights& weights) { weights.codes.row_stride = -1; }, "negative stride");
  expect_weights_refused([](Weights& weights) { weights.codes.rows = (1 << 24) + 1; }, "from 1 to 16777216");
  expect_weights_refused([](Weights& weights) { weights.codes.row_stride = std::int64_t{1} << 62; },
                         "overflows");
  expect_refusal([] { Linear(random_weights(spec), DType::f32, device()); }, "must be f16 or bf16");
}

TEST_P(LinearErrors, BadScalesAndZeroPointsAreNamedByPlace) {
  const auto only_at_3_1 = [](float value) {
    return [value](std::int64_t row, std::int64_t group) { return row == 3 && group == 1 ? value : 1.0F; };
  };
  expect_weights_refused(
      [&](Weights& weights) {
        set_part(weights, &Weights::scales,
                 {DType::f32, 16, 2, only_at_3_1(std::numeric_limits<float>::infinity())});
      },
      "output 3, group 1 is not finite");
  expect_weights_refused(
      [&](Weights& weights) {
        weights.scheme.zero_kind = ZeroKind::point;
        set_part(weights, &Weights::zeros, {DType::uint8, 16, 2, only_at_3_1(16)});
      },
      "zero point of output 3, group 1");
}

TEST_P(LinearErrors, ThePackedBufferMustBeLargeAndAligned) {
  const Buffer memory(spec.packed_size() + 16, device());
  expect_refusal([&] { Linear(spec, memory.bytes().first(100), device()); }, "has 100 bytes");
  expect_refusal([&] { pack(random_weights(spec), DType::bf16, memory.bytes().subspan(8), device()); },
                 "aligned to 16");
}

TEST_P(LinearErrors, ForwardRefusesWhatItCannotRunAndWritesNothing) {
  const Linear layer(random_weights(spec), DType::bf16, device());
  const Tensor x = Tensor::random(DType::bf16, 4, 256, device());
  const Tensor y(DType::bf16, 4, 16, device());
  const Buffer workspace(layer.workspace_size(4), device());
  const auto expect_call_refused = [&](const std::function<void(Matrix&, Matrix&)>& spoil,
                                       const std::string& cause) {
    Matrix input = x.view();
    Matrix output = y.view();
    spoil(input, output);
    expect_refusal([&] { layer.forward(input, output, workspace.bytes()); }, cause);
  };
  expect_call_refused([](Matrix& in, Matrix&) { in.columns = 255; }, "x is [4, 255] but must be [4, 256]");
  expect_call_refused([](Matrix& in, Matrix&) { in.dtype = DType::f16; }, "x is f16 but must be bf16");
  expect_call_refused([](Matrix& in, Matrix&) { in.data = nullptr; }, "x is null");
  expect_call_refused([](Matrix& in, Matrix&) { in.device = Device::cuda(7); }, "x is on cuda:7");
  expect_call_refused([](Matrix& in, Matrix&) { in.rows = std::int64_t{1} << 31; }, "2147483648 rows");
  expect_call_refused([](Matrix&, Matrix& out) { out.rows = 3; }, "y is [3, 16]");
  expect_call_refused([](Matrix&, Matrix& out) { out.column_stride = 2; }, "contiguous");
  expect_call_refused([](Matrix&, Matrix& out) { out.row_stride = 8; }, "overlap");
  expect_call_refused([](Matrix& in, Matrix& out) { out.data = in.data; }, "x and y overlap");
  expect_call_refused([&](Matrix&, Matrix& out) { out.data = workspace.data(); }, "workspace overlaps");
  expect_refusal([&] { layer.forward(x.view(), y.view(), workspace.bytes().first(10)); },
                 "workspace has 10 bytes");
  EXPECT_THAT(values_of(y.view()), ::testing::Each(::testing::IsNan()));
}

TEST_P(LinearErrors, ConvertWorksInPlaceAndRefusesAnyOtherOverlap) {
  const auto counting = [](std::int64_t row, std::int64_t column) {
    return static_cast<float>(2 * row + column);
  };
  const Tensor values(DType::bf16, 2, 2, counting, device());
  expect_refusal([&] { convert(values.view().transposed(), values.view()); }, "overlap");
  const Matrix first_row(values.view().data, DType::bf16, {1, 2}, device());
  expect_refusal([&] { convert(first_row, {first_row.data, DType::f32, {1, 2}, device()}); }, "overlap");

  convert(values.columns(1, 1), values.columns(0, 1));
  Matrix halves = values.view();
  halves.dtype = DType::f16;
  convert(values.view(), halves);
  EXPECT_THAT(values_of(halves), ::testing::ElementsAre(1, 1, 3, 3));
}

TEST(DeviceErrors, NameTheDeviceAndTheRemedy) {
  EXPECT_EQ(Device::parse("cuda:3"), Device::cuda(3));
  expect_refusal([] { Device::parse("cuda:1x"); }, "use cpu, cuda or cuda:INDEX");
  expect_refusal([] { Device::parse("g\npu\u009b\u00a7"); }, "'g\\x0apu\\u009b\u00a7'");
  expect_refusal([] { Buffer(1, Device::cuda(999)); }, "cannot use cuda:999");
  expect_refusal([] { Buffer(std::size_t{1} << 60, Device::cpu()); }, "cannot allocate");
}

}  // namespace
}  // namespace garfish::testing
