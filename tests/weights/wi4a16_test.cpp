#include <fstream>
#include <nlohmann/json.hpp>

#include "support/environment.hpp"
#include "support/hex.hpp"
#include "weights/dense_sample.hpp"
#include "weights/view.hpp"

namespace garfish::testing {
namespace {

/// The operator's outputs for a [K,N] matrix, in memory that starts dirty.
struct Outputs {
  std::vector<Buffer> memory;
  Matrix codes;
  Matrix scales;
  Matrix zeros;

  explicit Outputs(const ConstMatrix& dense)
      : codes(dirty(DType::int8, dense.columns / 2, dense.rows, dense.device)),
        scales(dirty(dense.dtype, dense.rows / 128, dense.columns, dense.device)),
        zeros(dirty(dense.dtype, dense.rows / 128, dense.columns, dense.device)) {}

  void fill_from(const ConstMatrix& dense) const { quantize_wi4a16(dense, codes, scales, zeros); }

 private:
  Matrix dirty(DType dtype, std::int64_t rows, std::int64_t columns, Device device) {
    const std::string dirt(rows * columns * bit_width(dtype) / 8, '\xA5');
    const Buffer& buffer = memory.emplace_back(dirt.size(), device);
    copy(buffer.data(), device, dirt.data(), Device::cpu(), dirt.size());
    return {buffer.data(), dtype, {rows, columns}, device};
  }
};

class Wi4a16 : public DeviceTest {
 protected:
  static void expect_agreement_with_absmax(DenseSample dense) {
    const ConstMatrix input = dense.on(device()).transposed();
    const Outputs outputs(input);
    outputs.fill_from(input);

    const Weights expected = quantize(dense.matrix(), {}, QuantizeMethod::absmax);
    const detail::WeightsView weights(expected);
    std::string codes;
    for (std::int64_t output = 0; output < weights.outputs(); output += 2) {
      for (std::int64_t k = 0; k < weights.inputs(); ++k) {
        codes += static_cast<char>((weights.code(output, k) | weights.code(output + 1, k) << 4) ^ 0x88);
      }
    }
    const DenseSample scales(input.dtype, weights.groups(), weights.outputs());
    convert(expected.scales.transposed(), scales.matrix());
    EXPECT_TRUE(bytes_of(outputs.codes) == codes);
    EXPECT_TRUE(bytes_of(outputs.scales) == bytes_of(scales.matrix()));
    EXPECT_THAT(bytes_of(outputs.zeros), ::testing::Each('\0'));
  }
};
GARFISH_ON_EACH_DEVICE(Wi4a16);

TEST_P(Wi4a16, MatchesTheGoldenVectors) {
  const auto path = outside_data("operators/wi4a16_quantize.json");
  if (!path) GTEST_SKIP() << "GARFISH_TEST_DATA has no operators/wi4a16_quantize.json";
  const auto cases = nlohmann::json::parse(std::ifstream(*path));
  ASSERT_FALSE(cases.empty());
  for (const auto& golden : cases) {
    const DType dtype = golden["dtype"] == "fp16" ? DType::f16 : DType::bf16;
    DenseSample dense(dtype, golden["K"], golden["N"]);
    const std::string weights = from_hex(golden["w"]);
    std::memcpy(dense.matrix().data, weights.data(), weights.size());
    const ConstMatrix input = dense.on(device());
    const Outputs outputs(input);
    outputs.fill_from(input);
    EXPECT_EQ(bytes_of(outputs.codes), from_hex(golden["quant_weight"]));
    EXPECT_EQ(bytes_of(outputs.scales), from_hex(golden["scales"]));
    EXPECT_THAT(bytes_of(outputs.zeros), ::testing::Each('\0'));
  }
}

TEST_P(Wi4a16, IsAbsmaxInAnotherForm) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const Arrangement arrangement :
         {Arrangement::columns, Arrangement::padded_columns, Arrangement::rows}) {
      expect_agreement_with_absmax(awkward_sample(dtype, 256, arrangement));
      expect_agreement_with_absmax(DenseSample(dtype, 2, 128, arrangement));
      expect_agreement_with_absmax(DenseSample(dtype, 136, 640, arrangement));
    }
  }
}

TEST_P(Wi4a16, NamesTheFirstWeightThatIsNotFinite) {
  DenseSample dense(DType::bf16, 16, 256, Arrangement::columns);
  dense.set(3, 200, std::nanf(""));
  dense.set(4, 1, std::nanf(""));
  const ConstMatrix input = dense.on(device()).transposed();
  EXPECT_THAT([&] { Outputs(input).fill_from(input); }, throws_error("output 3, input 200 is not finite"));
}

TEST_P(Wi4a16, TakesEmptyMatrices) {
  for (const auto& [inputs, outputs] : {std::pair(0, 6), {128, 0}}) {
    const ConstMatrix input(nullptr, DType::f16, {inputs, outputs}, device());
    EXPECT_NO_THROW(Outputs(input).fill_from(input));
  }
}

TEST(Wi4a16Arguments, AreChecked) {
  const DenseSample dense(DType::f32, 256, 6);
  const ConstMatrix input(dense.matrix().data, DType::f16, {256, 6});
  const Outputs outputs(input);
  const auto attempt = [&](DType dtype, std::int64_t rows, std::int64_t columns) {
    return [=, &outputs] { outputs.fill_from({input.data, dtype, {rows, columns}}); };
  };
  EXPECT_THAT(attempt(DType::f32, 256, 6), throws_error("takes f16 or bf16"));
  EXPECT_THAT(attempt(DType::f16, 192, 6), throws_error("multiple of 128"));
  EXPECT_THAT(attempt(DType::f16, 256, 5), throws_error("N even"));
  EXPECT_THAT(attempt(DType::f16, 128, 6), throws_error("codes is [3, 256] but must be [3, 128]"));
  EXPECT_THAT(attempt(DType::bf16, 256, 6), throws_error("scales is f16 but must be bf16"));
  EXPECT_THAT([&] { quantize_wi4a16(input, outputs.codes, outputs.scales, outputs.scales); },
              throws_error("overlap"));
}

}  // namespace
}  // namespace garfish::testing
