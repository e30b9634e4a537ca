// Outside answers for TensorRT-LLM's groupwise product, whose tensors are [K,N] and [G,N].

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "devices/backends.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

class GoldenMatmul : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(GoldenMatmul);

Tensor from_hex(const std::string& hex, DType dtype, std::int64_t rows, std::int64_t columns) {
  Tensor tensor(dtype, rows, columns);
  const std::span bytes = tensor.buffer().bytes();
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    bytes[index] = static_cast<std::byte>(std::stoi(hex.substr(2 * index, 2), nullptr, 16));
  }
  return tensor;
}

Weights weights_of_case(const nlohmann::json& entry, DType dtype) {
  constexpr int int8_flag = 16;
  const bool is_int8 = (entry["quant_algo"].get<int>() & int8_flag) != 0;
  const std::int64_t outputs = entry["N"];
  const std::int64_t inputs = entry["K"];
  Weights weights;
  weights.scheme = {is_int8 ? WeightType::int8 : WeightType::int4, entry["group_size"],
                    entry.contains("zeros") ? ZeroKind::offset : ZeroKind::symmetric};
  // With FP8 activations, scales and zeros are halves whatever the other tensors are.
  const bool is_w4a8 = entry.contains("a_e4m3");
  const DType scale_dtype = is_w4a8 ? DType::f16 : dtype;
  if (is_w4a8) weights.scheme.input_rounding = InputRounding::fp8_static;
  const auto read = [&](const char* key, ConstMatrix Weights::* part, DType type, std::int64_t rows,
                        std::int64_t columns) {
    if (!entry.contains(key)) return;
    set_part(weights, part, from_hex(entry[key], type, columns, rows));
    weights.*part = (weights.*part).transposed();
  };
  read("q_row_major", &Weights::codes, is_int8 ? DType::int8 : DType::int4, outputs, inputs);
  read("scales", &Weights::scales, scale_dtype, outputs, weights.scheme.group_count(inputs));
  read("zeros", &Weights::zeros, scale_dtype, outputs, weights.scheme.group_count(inputs));
  read("pre_scale", &Weights::pre_scale, dtype, 1, inputs);
  read("bias", &Weights::bias, dtype, 1, outputs);
  return weights;
}

/// The reference's, row by row.
std::vector<detail::Expectation> expectations(const Weights& weights, const ConstMatrix& x, float alpha) {
  const detail::WeightsView view(weights);
  const bool rounds = weights.scheme.input_rounding != InputRounding::none;
  std::vector<detail::RoundedInput> rounded(x.rows * x.columns);
  if (rounds)
    detail::backend_of(Device::cpu()).jobs().run(detail::RoundInputs{view, x, {}, rounded.data()}, nullptr);
  std::vector<detail::Expectation> all(x.rows * view.outputs());
  const detail::OutputSample every{std::ssize(all), 1};
  detail::backend_of(Device::cpu())
      .jobs()
      .run(
          detail::ExpectOutputs{
              view, x, rounds ? rounded.data() : nullptr, x.dtype, x.dtype, alpha, {}, every, all.data()},
          nullptr);
  return all;
}

TEST_P(GoldenMatmul, TheReferenceAndEveryTacticMatchEachCase) {
  const auto path = outside_data("operators/groupwise_matmul.json");
  if (!path) GTEST_SKIP() << "GARFISH_TEST_DATA has no operators/groupwise_matmul.json";
  const nlohmann::json cases = nlohmann::json::parse(std::ifstream(*path));
  ASSERT_EQ(cases.size(), 4);
  for (const nlohmann::json& entry : cases) {
    const DType dtype = entry["dtype"] == "fp16" ? DType::f16 : DType::bf16;
    const float alpha = entry.contains("a_e4m3") ? entry["alpha"].get<float>() : 1;
    const Weights weights = weights_of_case(entry, dtype);
    const Tensor x = from_hex(entry["x"], dtype, entry["M"], entry["K"]);
    const Tensor x_on_device(dtype, entry["M"], entry["K"], device());
    copy(x_on_device.view().data, device(), x.view().data, Device::cpu(), x.buffer().size());
    const std::vector<detail::Expectation> reference = expectations(weights, x.view(), alpha);

    for (const Linear& layer : all_tactics(weights, dtype, device())) {
      std::istringstream answers(entry["y"].get<std::string>());
      auto expected = reference.begin();
      for (const float actual : outputs_of(layer, x_on_device.view(), alpha)) {
        double answer = 0;
        ASSERT_TRUE(answers >> answer);
        ASSERT_NEAR(expected->value, answer, 1e-8 * std::fabs(answer));
        // FP8's bound, being for the worst case, would not tell rounded activations from unrounded ones.
        ASSERT_NEAR(actual, answer, std::min(expected->bound, expected->typical / 32))
            << layer.tactic(1).name();
        ++expected;
      }
    }
  }
}

TEST(GoldenScales, SwizzledOffsetsMatch) {
  const auto path = outside_data("operators/fp4_scale_offsets.json");
  if (!path) GTEST_SKIP() << "GARFISH_TEST_DATA has no operators/fp4_scale_offsets.json";
  const nlohmann::json entry = nlohmann::json::parse(std::ifstream(*path));
  std::istringstream offsets(entry["offsets"].get<std::string>());
  const std::int64_t groups = entry["scale_columns"];
  for (std::int64_t index = 0; index < entry["rows"].get<int>() * groups; ++index) {
    std::int64_t offset = 0;
    ASSERT_TRUE(offsets >> offset);
    ASSERT_EQ(detail::swizzled_scale_index(index / groups, index % groups, groups), offset);
  }
}

}  // namespace
}  // namespace garfish::testing
