#include <gmock/gmock.h>

#include "garfish/error.hpp"
#include "garfish/raw_layout.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

class Packing : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(Packing);
class GpuPacking : public GpuTest {};

void expect_same_values(const Weights& actual, const Weights& expected) {
  EXPECT_EQ(actual.scheme, expected.scheme);
  EXPECT_EQ(actual.input_scale, expected.input_scale);
  EXPECT_EQ(actual.scales.dtype, expected.scales.dtype);
  for (const auto part : {&Weights::codes, &Weights::scales, &Weights::zeros, &Weights::pre_scale,
                          &Weights::bias, &Weights::channel_scale, &Weights::input_order}) {
    EXPECT_EQ(values_of(actual.*part), values_of(expected.*part));
  }
}

/// With every option, and with each type of scales in turn.
std::vector<LayerSpec> full_specs() {
  std::vector<LayerSpec> specs = all_schemes(21, 301, {16, 64, 256, Scheme::whole_row});
  for (std::size_t index = 0; index < specs.size(); ++index)
    specs[index].scale_dtype = static_cast<DType>(index % 3);
  std::ranges::copy(float_schemes(150, 301), std::back_inserter(specs));
  for (std::size_t index = 0; index < specs.size(); ++index) {
    specs[index].has_bias = specs[index].has_pre_scale = true;
    specs[index].has_channel_scale = index % 5 < 2;
    specs[index].order_length = index % 7 < 3 ? 400 : 0;
  }
  return specs;
}

TEST_P(Packing, UnpackingLosesNothing) {
  for (const LayerSpec& spec : full_specs()) {
    SCOPED_TRACE(spec.description());
    const Weights weights = random_weights(spec);
    const Linear layer(weights, spec.activation_dtype, device());
    EXPECT_EQ(layer.spec(), spec);
    expect_same_values(layer.weights(), weights);
  }
}

TEST_P(Packing, KeepsScalesOfEveryMagnitudeInOneChannel) {
  const std::vector<float> scales{0x1p-24F, -65504, 0, 0x1.004p-14F, 1, 0x1p-24F, 0x3p-24F, 0x1p-10F};
  for (const DType scale_dtype : {DType::f16, DType::f32}) {
    for (const ZeroKind zero : {ZeroKind::symmetric, ZeroKind::offset}) {
      Weights weights = random_weights({{.zero_kind = zero}, 2, 512});
      set_part(weights, &Weights::scales,
               {scale_dtype, 2, 4, [&](auto row, auto group) { return scales[row * 4 + group]; }});
      if (zero == ZeroKind::offset) weights.zeros = weights.scales;
      expect_same_values(Linear(weights, DType::f16, device()).weights(), weights);
      expect_all_tactics_right(weights, DType::f16, device(), {3}, 0x1p-10F);
    }
  }
}

TEST_P(Packing, TakesSignedCodesAndTransposedParts) {
  const Weights plain = random_weights({{.group_size = 32, .zero_kind = ZeroKind::point}, 9, 70});
  const auto transposed = [](const ConstMatrix& part, DType dtype, float shift) {
    const std::vector<float> values = values_of(part);
    return Tensor(dtype, part.columns, part.rows,
                  [&](auto column, auto row) { return values[row * part.columns + column] + shift; });
  };
  Weights other = plain;
  set_part(other, &Weights::codes, transposed(plain.codes, DType::int4, -8));
  set_part(other, &Weights::zeros, transposed(plain.zeros, DType::int8, -8));
  set_part(other, &Weights::scales, transposed(plain.scales, DType::bf16, 0));
  for (const auto part : {&Weights::codes, &Weights::zeros, &Weights::scales})
    other.*part = (other.*part).transposed();
  expect_same_values(Linear(other, DType::bf16, device()).weights(), plain);
}

TEST_P(Packing, ACallersBufferServesAsTheLayersOwnDoes) {
  const LayerSpec spec{.scheme = {}, .outputs = 40, .inputs = 300, .has_pre_scale = true, .has_bias = true};
  const Buffer memory = poisoned_buffer(2 * spec.packed_size() + 32, device());
  const std::span first = memory.bytes().subspan(16, spec.packed_size());
  const std::span second = memory.bytes().subspan(16 + first.size(), first.size());
  const Linear layer(spec, first, device());
  pack(random_weights(spec, 1), DType::bf16, first, device());
  pack(random_weights(spec, 2).to(device()), DType::bf16, second, device());

  const Tensor x = Tensor::random(DType::bf16, 20, 300, device());
  const auto owned_outputs = [&](int seed) {
    return outputs_of({random_weights(spec, seed), DType::bf16, device()}, x.view());
  };
  EXPECT_EQ(outputs_of(layer, x.view()), owned_outputs(1));
  EXPECT_EQ(outputs_of(layer.with_buffer(second).settled(), x.view()), owned_outputs(2));
  const Linear without_weights(layer.spec(), device());
  EXPECT_EQ(outputs_of(without_weights.with_buffer(second), x.view()), owned_outputs(2));
  EXPECT_THROW(outputs_of(without_weights, x.view()), Error);
  const std::vector<std::byte> after = bytes_of(memory);
  EXPECT_THAT(std::vector(after.end() - 16, after.end()), ::testing::Each(std::byte{0xFF}));
}

TEST_P(Packing, CodesInARawLayoutGiveTheSameBytes) {
  for (const LayerSpec& spec : all_schemes(12, 384, {64})) {
    const Weights weights = random_weights(spec).to(device());
    const Buffer expected = poisoned_buffer(spec.packed_size(), device());
    pack(weights, spec.activation_dtype, expected.bytes(), device());
    const RawLayout last = spec.scheme.weight_bits() == 4 ? RawLayout::wi4a16 : RawLayout::sm90;
    for (int index = 0; index <= static_cast<int>(last); ++index) {
      const Tensor codes(weights.codes.dtype, spec.outputs, spec.inputs, device());
      to_raw_layout(weights.codes, RawLayout{index}, codes.buffer().bytes());
      Weights raw = weights;
      raw.codes = codes.view();
      const Buffer packed = poisoned_buffer(spec.packed_size(), device());
      pack_raw(raw, RawLayout{index}, spec.activation_dtype, packed.bytes());
      ASSERT_EQ(bytes_of(packed), bytes_of(expected)) << spec.description() << " in layout " << index;
    }
  }
}

TEST(PackingErrors, NameWhatDoesNotSuitARawLayout) {
  const Buffer packed(1 << 16, Device::cpu());
  const auto expect_refusal = [&](const Weights& weights, const char* cause) {
    EXPECT_THAT([&] { pack_raw(weights, RawLayout::sm80, DType::bf16, packed.bytes()); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(cause)));
  };
  expect_refusal(random_weights({{}, 4, 96}), "multiples of [4, 64]");
  expect_refusal(random_weights({{WeightType::mxfp4, 32}, 4, 64, DType::bf16, DType::e8m0}),
                 "is e2m1 but must be int4");
  Weights narrowed = random_weights({{}, 4, 128});
  narrowed.codes.columns = 64;
  expect_refusal(narrowed, "must be contiguous");
}

TEST_P(Packing, DequantizingFollowsEachKindOfZero) {
  Weights weights = weights_of(
      {.group_size = 16}, 1, 17, [](auto, auto input) { return input == 0 ? -8 : 7; },
      [](auto, auto group) { return group == 0 ? 0.5F : -2.0F; });
  const auto first_and_last = [&] {
    const Tensor dense(DType::f16, 1, 17, device());
    dequantize(weights.to(device()), dense.view());
    return std::pair(values_of(dense.view()).front(), values_of(dense.view()).back());
  };
  EXPECT_EQ(first_and_last(), std::pair(-4.0F, -14.0F));
  weights.scheme.zero_kind = ZeroKind::point;
  set_part(weights, &Weights::zeros, {DType::int8, 1, 2, [](auto, auto) { return -2; }});
  EXPECT_EQ(first_and_last(), std::pair(-3.0F, -18.0F));
  weights.scheme.zero_kind = ZeroKind::offset;
  set_part(weights, &Weights::zeros, {DType::f32, 1, 2, [](auto, auto) { return 0.25F; }});
  EXPECT_EQ(first_and_last(), std::pair(-3.75F, -13.75F));
}

TEST_F(GpuPacking, GivesTheBytesThatTheCpuDoes) {
  for (const LayerSpec& spec : full_specs()) {
    const auto packed_on = [&](Device device) {
      const Buffer packed = poisoned_buffer(spec.packed_size(), device);
      pack(random_weights(spec), spec.activation_dtype, packed.bytes(), device);
      return bytes_of(packed);
    };
    ASSERT_EQ(packed_on(Device::cuda()), packed_on(Device::cpu())) << spec.description();
  }
}

TEST_F(GpuPacking, InStreamOrderMarksAChannelWhoseZeroPointIsOutOfRange) {
  const LayerSpec spec{{.zero_kind = ZeroKind::point}, 2, 128};
  Weights weights = random_weights(spec);
  set_part(weights, &Weights::zeros, {DType::uint8, 2, 1, [](auto row, auto) { return row == 0 ? 15 : 16; }});
  const Buffer packed(spec.packed_size(), Device::cuda());
  pack(weights.to(Device::cuda()), DType::bf16, packed.bytes(), Device::cuda());
  const std::vector<float> y = outputs_of({spec, packed.bytes(), Device::cuda()},
                                          Tensor::random(DType::bf16, 1, 128, Device::cuda()).view());
  EXPECT_TRUE(std::isfinite(y[0]));
  EXPECT_TRUE(std::isnan(y[1]));
}

}  // namespace
}  // namespace garfish::testing
