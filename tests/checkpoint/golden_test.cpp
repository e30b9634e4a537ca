// Outside checkpoints, one for each main format, with their producers' own dequantized weights.

#include <cmath>
#include <numeric>

#include "garfish/checkpoint.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

struct Golden {
  const char* folder;
  const char* scheme;
  InputRounding rounding = InputRounding::none;
};

constexpr Golden goldens[] = {
    {"gptq-int4-g128", "w4a16"},
    {"gptq-v2-int4-g128-asym", "w4a16"},
    {"awq-int4-g128", "w4a16"},
    {"ct-int4-g128", "w4a16"},
    {"ct-fp8-channel", "fp8", InputRounding::fp8_per_token},
    {"ct-nvfp4", "nvfp4", InputRounding::nvfp4},
    {"ct-mxfp4", "mxfp4a16"},
    {"fp8-block128", "fp8", InputRounding::fp8_per_group},
    {"modelopt-w4a16-awq", "w4a16"},
    {"modelopt-fp8", "fp8", InputRounding::fp8_static},
    {"modelopt-nvfp4", "nvfp4", InputRounding::nvfp4},
};

class GoldenCheckpoints : public DeviceTest {
 protected:
  using LayerCheck =
      std::function<void(const Golden& golden, const std::string& layer, const Weights& weights)>;

  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    const auto found = outside_data("checkpoints");
    if (!found) GTEST_SKIP() << "GARFISH_TEST_DATA does not hold checkpoints";
    root_ = *found;
  }

  void for_each_layer(const CheckpointOptions& options, const LayerCheck& check) const {
    for (const Golden& golden : goldens) {
      const Checkpoint checkpoint = Checkpoint::open(root_ / golden.folder, options);
      std::vector<std::string> layers = checkpoint.layers();
      layers.insert(layers.end(), checkpoint.dense_layers().begin(), checkpoint.dense_layers().end());
      EXPECT_EQ(3 * layers.size(), answers(golden).names().size()) << golden.folder;
      for (const std::string& layer : layers) {
        SCOPED_TRACE(golden.folder + (", " + layer));
        check(golden, layer, checkpoint.weights(layer));
      }
    }
  }

  [[nodiscard]] std::vector<float> answer(const Golden& golden, const std::string& tensor) const {
    return values_of(answers(golden).read(tensor).matrix);
  }

  /// The norm of the layer's errors over that of the expected outputs.
  [[nodiscard]] double error_of(const Linear& linear, const Golden& golden, const std::string& layer) const {
    const std::vector<float> inputs = answer(golden, layer + ".x");
    const std::int64_t columns = linear.spec().inputs;
    const Tensor x(
        linear.spec().activation_dtype, 2, columns,
        [&](std::int64_t row, std::int64_t column) { return inputs[row * columns + column]; }, device());
    const std::vector<float> actual = outputs_of(linear, x.view());
    const std::vector<float> expected = answer(golden, layer + ".y");
    double errors = 0;
    for (std::size_t index = 0; index < expected.size(); ++index)
      errors += std::pow(actual.at(index) - expected[index], 2);
    return std::sqrt(errors / std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0));
  }

  static std::vector<DType> dtypes_for(const Weights& weights) {
    if (weights.scheme.is_dense()) return {weights.codes.dtype};
    return {DType::f16, DType::bf16};
  }

 private:
  [[nodiscard]] TensorFile answers(const Golden& golden) const {
    return TensorFile::open(root_ / golden.folder / "expected.safetensors");
  }

  std::filesystem::path root_;
};
GARFISH_ON_EACH_DEVICE(GoldenCheckpoints);

TEST_P(GoldenCheckpoints, HaveTheProducersWeights) {
  for_each_layer({}, [&](const Golden& golden, const std::string& layer, const Weights& weights) {
    const Tensor dense(DType::f32, weights.outputs(), weights.inputs(), device());
    dequantize(weights.to(device()), dense.view());
    const std::vector<float> actual = values_of(dense.view());
    const std::vector<float> expected = answer(golden, layer + ".weight");
    ASSERT_EQ(actual.size(), expected.size());
    for (std::size_t index = 0; index < expected.size(); ++index)
      ASSERT_NEAR(actual[index], expected[index], 1e-6 * std::fabs(expected[index]));
  });
}

TEST_P(GoldenCheckpoints, GiveTheExpectedOutputsWeightOnly) {
  for_each_layer(
      {.weight_only = true}, [&](const Golden& golden, const std::string& layer, const Weights& weights) {
        for (const DType dtype : dtypes_for(weights)) {
          const double unit = dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
          EXPECT_LT(error_of(Linear(weights, dtype, device()), golden, layer), 2 * unit) << name(dtype);
        }
      });
}

TEST_P(GoldenCheckpoints, RoundActivationsAsTheyAsk) {
  for_each_layer({}, [&](const Golden& golden, const std::string& layer, const Weights& weights) {
    if (weights.scheme.is_dense()) return;
    EXPECT_EQ(weights.scheme.name(), golden.scheme);
    EXPECT_EQ(weights.scheme.input_rounding, golden.rounding);
    const Linear linear(weights, DType::bf16, device());
    for (const std::int64_t tokens : {2, 40}) EXPECT_TRUE(passed(verify(linear, weights, tokens)));
    // The expected outputs have exact inputs. One rounding to e4m3 is within 2^-4, and to e2m1 about 2^-2.
    EXPECT_LT(error_of(linear, golden, layer), golden.rounding == InputRounding::nvfp4 ? 0x1p-2 : 0x1p-4);
  });
}

}  // namespace
}  // namespace garfish::testing
