#include "garfish/raw_layout.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/random.hpp"
#include "garfish/quantize.hpp"
#include "support/allocations.hpp"
#include "support/environment.hpp"
#include "support/hex.hpp"
#include "support/scratch.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {
namespace {

class RawLayouts : public DeviceTest {
 protected:
  static Buffer written(const ConstMatrix& codes, RawLayout layout) {
    Buffer raw = poisoned_buffer(codes.rows * codes.columns * bit_width(codes.dtype) / 8, device());
    to_raw_layout(codes, layout, raw.bytes());
    return raw;
  }
};
GARFISH_ON_EACH_DEVICE(RawLayouts);

TEST_P(RawLayouts, MatchTensorRtLlmInBothDirections) {
  const auto path = outside_data("operators/weight_layouts.json");
  if (!path) GTEST_SKIP() << "GARFISH_TEST_DATA has no operators/weight_layouts.json";
  const nlohmann::json cases = nlohmann::json::parse(std::ifstream(*path));
  ASSERT_EQ(cases.size(), 3);
  for (const nlohmann::json& entry : cases) {
    const bool is_w4a8 = entry["mode"] == "w4a8";
    const DType dtype = entry["mode"] == "w8a16" ? DType::int8 : DType::int4;
    const auto given = [&](const char* key) {
      Tensor tensor(dtype, entry["K"], entry["N"], device());
      copy(tensor.view().data, device(), from_hex(entry[key]).data(), Device::cpu(), tensor.buffer().size());
      return tensor;
    };
    const Tensor row_major = given("row_major");
    for (const auto& [key, layout] : {std::pair{"row_major", RawLayout::row_major},
                                      {"plain", RawLayout::plain},
                                      {"sm80", is_w4a8 ? RawLayout::sm80_w4a8 : RawLayout::sm80},
                                      {"sm90", is_w4a8 ? RawLayout::sm90_w4a8 : RawLayout::sm90}}) {
      SCOPED_TRACE(entry["mode"].get<std::string>() + " " + key);
      const Buffer expected = given(key).buffer();
      EXPECT_EQ(bytes_of(written(row_major.view().transposed(), layout)), bytes_of(expected));
      const Tensor read(dtype, entry["K"], entry["N"], device());
      from_raw_layout(expected.bytes(), layout, read.view().transposed());
      EXPECT_EQ(bytes_of(read.buffer()), bytes_of(row_major.buffer()));
    }
  }
}

TEST_P(RawLayouts, StartWithTheRowsThatTheirKernelsExpect) {
  const auto first_inputs = [](DType dtype, RawLayout layout) {
    // Half of each input's number fits 4 bits, and its parity takes a second pass.
    const auto slots = [&](const ValueAt& code_at) {
      const Buffer raw = written(Tensor(dtype, 4, 128, code_at, device()).view(), layout);
      return values_of(ConstMatrix(raw.data(), dtype, {8}, device()));
    };
    std::vector<float> inputs =
        slots([](auto, std::int64_t input) { return static_cast<float>(input % 32 >> 1); });
    const std::vector<float> odd =
        slots([](auto, std::int64_t input) { return static_cast<float>(input % 2); });
    for (std::size_t slot = 0; slot < inputs.size(); ++slot) inputs[slot] = 2 * inputs[slot] + odd[slot];
    return inputs;
  };
  using ::testing::ElementsAre;
  EXPECT_THAT(first_inputs(DType::uint4, RawLayout::sm90), ElementsAre(0, 8, 16, 24, 1, 9, 17, 25));
  EXPECT_THAT(first_inputs(DType::uint8, RawLayout::sm80), ElementsAre(0, 8, 1, 9, 2, 10, 3, 11));
  EXPECT_THAT(first_inputs(DType::uint4, RawLayout::sm80_w4a8), ElementsAre(0, 2, 16, 18, 1, 3, 17, 19));
}

TEST_P(RawLayouts, KeepEveryCodeWhateverItsSignAndStrides) {
  constexpr std::int64_t outputs = 12;
  constexpr std::int64_t inputs = 384;
  for (const auto& [with_sign, without] :
       {std::pair{DType::int4, DType::uint4}, std::pair{DType::int8, DType::uint8}}) {
    const int middle = 1 << (bit_width(without) - 1);
    const auto code_at = [&](std::int64_t row, std::int64_t column) {
      return static_cast<float>(detail::random_bits(row, column) % (2 * middle));
    };
    const Tensor wide(without, outputs, inputs + 3, code_at, device());
    const Tensor expected(with_sign, outputs, inputs, [&](std::int64_t row, std::int64_t column) {
      return code_at(row, column) - static_cast<float>(middle);
    });
    const RawLayout last = middle == 8 ? RawLayout::wi4a16 : RawLayout::sm90;
    for (int layout = 0; layout <= static_cast<int>(last); ++layout) {
      const Buffer raw = written(wide.columns(0, inputs), RawLayout{layout});
      const Tensor read(with_sign, outputs, inputs, device());
      from_raw_layout(raw.bytes(), RawLayout{layout}, read.view());
      EXPECT_EQ(bytes_of(read.buffer()), bytes_of(expected.buffer())) << layout;
    }
  }
}

TEST_P(RawLayouts, HoldWhatWi4a16Writes) {
  const Tensor dense = Tensor::random(DType::f16, 256, 6, device());
  const Tensor pairs(DType::int8, 3, 256, device());
  const Tensor scales(DType::f16, 2, 6, device());
  const Tensor zeros(DType::f16, 2, 6, device());
  quantize_wi4a16(dense.view(), pairs.view(), scales.view(), zeros.view());
  const Weights weights = quantize(dense.view().transposed(), {}, QuantizeMethod::absmax);
  EXPECT_EQ(bytes_of(written(weights.codes, RawLayout::wi4a16)), bytes_of(pairs.buffer()));
}

TEST_P(RawLayouts, SwizzledScalesComeOutOfTheirTiles) {
  // Two tiles by two. A byte holds the number of its tile, and its place in its 16-byte line.
  const Tensor raw(
      DType::uint8, 4, 512,
      [](std::int64_t tile, std::int64_t byte) { return static_cast<float>(16 * tile + byte % 16); },
      device());
  const Tensor scales(DType::e4m3, 170, 6, device());
  from_swizzled_scales(raw.buffer().bytes(), scales.view());
  const Tensor expected(DType::uint8, 170, 6, [](std::int64_t row, std::int64_t group) {
    const std::int64_t tile = row / 128 * 2 + group / 4;
    const std::int64_t place = row % 128 / 32 * 4 + group % 4;
    return static_cast<float>(16 * tile + place);
  });
  EXPECT_EQ(bytes_of(scales.buffer()), bytes_of(expected.buffer()));
  EXPECT_THAT([&] { from_swizzled_scales(raw.buffer().bytes().first(1020), scales.view()); },
              refuses(ErrorCode::invalid_argument, "has 1020 bytes but the scales fill 2048"));
}

TEST_P(RawLayouts, AllocateNothing) {
  const Tensor codes(DType::int4, 4, 64, device());
  const Buffer raw = written(codes.view(), RawLayout::sm80);
  const std::int64_t before = allocation_count();
  to_raw_layout(codes.view(), RawLayout::sm80, raw.bytes());
  from_raw_layout(raw.bytes(), RawLayout::sm80, codes.view());
  EXPECT_EQ(allocation_count(), before);
  synchronize(device());
}

TEST(RawLayoutErrors, NameTheCause) {
  const auto expect_refusal = [](const Matrix& codes, RawLayout layout, std::span<const std::byte> raw,
                                 const std::string& cause) {
    EXPECT_THAT([&] { from_raw_layout(raw, layout, codes); }, refuses(ErrorCode::invalid_argument, cause));
  };
  const Buffer raw(96, Device::cpu());
  const Tensor codes(DType::int4, 6, 32);
  expect_refusal(codes.view(), RawLayout::sm80, raw.bytes(), "multiples of [4, 64]");
  expect_refusal(Tensor(DType::int4, 12, 16).view(), RawLayout::sm90, raw.bytes(), "multiples of [1, 32]");
  expect_refusal(Tensor(DType::int4, 3, 64).view(), RawLayout::wi4a16, raw.bytes(), "multiples of [2, 1]");
  expect_refusal(Tensor(DType::int8, 3, 32).view(), RawLayout::sm90_w4a8, raw.bytes(), "has 4 bits");
  expect_refusal(Tensor(DType::e2m1, 6, 32).view(), RawLayout::plain, raw.bytes(), "must be int4");
  expect_refusal(codes.view(), RawLayout{7}, raw.bytes(), "unknown raw layout 7");
  expect_refusal(codes.view(), RawLayout::sm90, raw.bytes().first(95), "has 95 bytes but the codes fill 96");
  expect_refusal(codes.view(), RawLayout::sm90, codes.buffer().bytes(), "overlap");
  expect_refusal(codes.columns(0, 16), RawLayout::plain, raw.bytes().first(48), "must be contiguous");
}

}  // namespace
}  // namespace garfish::testing
