// Outside mixtures of experts, with the outputs of transformers on their producers' dequantized weights.

#include <cmath>
#include <numeric>

#include "garfish/checkpoint.hpp"
#include "garfish/experts.hpp"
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
    {"mixtral-ct-int4", "w4a16"},
    {"qwen3moe-gptq-int4", "w4a16"},
    {"deepseekv3-fp8-block", "fp8", InputRounding::fp8_per_group},
    {"gptoss-mxfp4", "mxfp4a16"},
    {"nemotronh-modelopt-nvfp4", "nvfp4", InputRounding::nvfp4},
    {"llama4-ct-fp8", "fp8", InputRounding::fp8_per_token},
};

/// The module of a checkpoint that has answers.
struct Case {
  std::string module;
  ExpertWeights weights;
  TensorFile answers;
};

class GoldenExperts : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    const auto found = outside_data("experts");
    if (!found) GTEST_SKIP() << "GARFISH_TEST_DATA does not hold experts";
    root_ = *found;
  }

  [[nodiscard]] Case case_of(const Golden& golden, const CheckpointOptions& options) const {
    const Checkpoint checkpoint = Checkpoint::open(root_ / golden.folder, options);
    const std::string& module = checkpoint.expert_layers().at(checkpoint.expert_layers().size() - 1);
    return {module, checkpoint.experts(module),
            TensorFile::open(root_ / golden.folder / "expected.safetensors")};
  }

  /// The norm of the layer's errors over that of the expected outputs.
  static double error_of(const Experts& layer, const Case& given) {
    const auto on_device = [](const garfish::Tensor& stored, DType dtype) {
      const std::vector<float> values = values_of(stored.matrix);
      const std::int64_t columns = stored.matrix.columns;
      return Tensor(
          dtype, stored.matrix.rows, columns,
          [&](std::int64_t row, std::int64_t column) { return values[row * columns + column]; }, device());
    };
    const Tensor x = on_device(given.answers.read(given.module + ".x"), layer.spec().up.activation_dtype);
    const Tensor weights = on_device(given.answers.read(given.module + ".expert_weights"), DType::f32);
    const garfish::Tensor stored_ids = given.answers.read_integers(given.module + ".expert_ids");
    const Tensor ids(DType::int32, stored_ids.matrix.rows, stored_ids.matrix.columns, device());
    copy(ids.view().data, device(), stored_ids.matrix.data, Device::cpu(), ids.buffer().size());
    const Tensor y(x.view().dtype, x.view().rows, x.view().columns, device());
    const Buffer workspace = poisoned_buffer(layer.workspace_size(x.view().rows), device());
    layer.forward(x.view(), {ids.view(), weights.view()}, y.view(), workspace.bytes());
    synchronize(device());

    const std::vector<float> actual = values_of(y.view());
    const std::vector<float> expected = values_of(given.answers.read(given.module + ".y").matrix);
    const double errors =
        std::transform_reduce(actual.begin(), actual.end(), expected.begin(), 0.0, std::plus(),
                              [](double one, double other) { return std::pow(one - other, 2); });
    return std::sqrt(errors / std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0));
  }

 private:
  std::filesystem::path root_;
};
GARFISH_ON_EACH_DEVICE(GoldenExperts);

TEST_P(GoldenExperts, GiveTheExpectedOutputsWeightOnly) {
  for (const Golden& golden : goldens) {
    const Case given = case_of(golden, {.weight_only = true});
    for (const DType dtype : {DType::f16, DType::bf16}) {
      // Twice a linear layer's allowance, since there are two of them.
      const double unit = dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
      EXPECT_LT(error_of(Experts(given.weights, dtype, device()), given), 4 * unit)
          << golden.folder << ", " << name(dtype);
    }
  }
}

TEST_P(GoldenExperts, RoundActivationsAsTheyAsk) {
  for (const Golden& golden : goldens) {
    SCOPED_TRACE(golden.folder);
    const Case given = case_of(golden, {});
    const Experts layer(given.weights, DType::bf16, device());
    for (const Scheme& scheme : {layer.spec().up.scheme, layer.spec().down.scheme}) {
      EXPECT_EQ(scheme.name(), golden.scheme);
      EXPECT_EQ(scheme.input_rounding, golden.rounding);
    }
    for (const std::int64_t tokens : {2, 40}) EXPECT_TRUE(passed(verify(layer, given.weights, tokens)));
    // The expected outputs have exact inputs. Each of two roundings to e4m3 is within 2^-4, and to e2m1 about
    // 2^-2.
    EXPECT_LT(error_of(layer, given), golden.rounding == InputRounding::nvfp4 ? 0x1p-1 : 0x1p-3);
  }
}

}  // namespace
}  // namespace garfish::testing
