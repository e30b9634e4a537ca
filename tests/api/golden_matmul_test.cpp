// Outside answers for TensorRT-LLM's groupwise product, whose tensors are [K,N] and [G,N].

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "support/environment.hpp"
#include "support/layers.hpp"
#include "weights/reference.hpp"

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
  const auto read = [&](const char* key, ConstMatrix Weights::* part, DType type, std::int64_t rows,
                        std::int64_t columns) {
    if (!entry.contains(key)) return;
    set_part(weights, part, from_hex(entry[key], type, columns, rows));
    weights.*part = (weights.*part).transposed();
  };
  read("q_row_major", &Weights::codes, is_int8 ? DType::int8 : DType::int4, outputs, inputs);
  read("scales", &Weights::scales, dtype, outputs, weights.scheme.group_count(inputs));
  read("zeros", &Weights::zeros, dtype, outputs, weights.scheme.group_count(inputs));
  read("pre_scale", &Weights::pre_scale, dtype, 1, inputs);
  read("bias", &Weights::bias, dtype, 1, outputs);
  return weights;
}

TEST_P(GoldenMatmul, TheReferenceAndEveryTacticMatchThe16BitCases) {
  const auto path = outside_data("operators/groupwise_matmul.json");
  if (!path) GTEST_SKIP() << "GARFISH_TEST_DATA has no operators/groupwise_matmul.json";
  int cases = 0;
  for (const nlohmann::json& entry : nlohmann::json::parse(std::ifstream(*path))) {
    if (entry.contains("a_e4m3")) continue;
    ++cases;
    const DType dtype = entry["dtype"] == "fp16" ? DType::f16 : DType::bf16;
    const Weights weights = weights_of_case(entry, dtype);
    const Tensor x = from_hex(entry["x"], dtype, entry["M"], entry["K"]);
    const Tensor x_on_device(dtype, entry["M"], entry["K"], device());
    copy(x_on_device.view().data, device(), x.view().data, Device::cpu(), x.buffer().size());

    for (const Linear& layer : all_tactics(weights, dtype, device())) {
      std::istringstream answers(entry["y"].get<std::string>());
      std::int64_t index = 0;
      for (const float actual : outputs_of(layer, x_on_device.view())) {
        double answer = 0;
        ASSERT_TRUE(answers >> answer);
        const detail::Expectation expected = detail::expect_output(
            detail::WeightsView(weights), x.view(), 1, index / weights.outputs(), index % weights.outputs());
        ASSERT_NEAR(expected.value, answer, 1e-8 * std::fabs(answer));
        ASSERT_NEAR(actual, answer, expected.bound) << layer.tactic(1).name();
        ++index;
      }
    }
  }
  EXPECT_EQ(cases, 3);
}

}  // namespace
}  // namespace garfish::testing
