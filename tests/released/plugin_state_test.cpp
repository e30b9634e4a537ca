// Engines that were built with version 0.1 must load, and give what they gave.

#include "released/plugin_states.hpp"
#include "support/hex.hpp"
#include "tensorrt/all_reduce_layer.hpp"

namespace garfish::tensorrt::testing {
namespace {

using garfish::testing::from_hex;

constexpr Device cpu = Device::cpu();

Engine engine_of(const ReleasedState& state) {
  return {{Fields::decode(from_hex(state.given)), Fields::decode(from_hex(state.built))},
          state.workspace_size};
}

/// The samples that hold weights have 2 outputs and 32 inputs, and amount to these small integers.
void expect_saved_layer(const PluginKind& kind, const ReleasedState& state, std::vector<float> bias) {
  constexpr int inputs = 32;
  std::vector<float> x;
  std::vector<float> expected = std::move(bias);
  for (int input = 0; input < inputs; ++input) {
    x.push_back(static_cast<float>(input));
    for (int output = 0; output < 2; ++output)
      expected[output] += static_cast<float>(input * ((3 * output + input) % 7 - 3));
  }
  const Node node(kind, DType::f16, 2, inputs, cpu);
  const Operands operands(node, 1);
  convert({x.data(), DType::f32, {inputs}}, {operands.x_memory().data(), DType::f16, {inputs}});
  Context context(node, engine_of(state));
  EXPECT_EQ(operands.result(context), expected);
}

TEST(ReleasedPluginState, OfGarfishLinear) {
  expect_saved_layer(garfish_linear, linear_0_1, {1, -1});
}

TEST(ReleasedPluginState, OfCustomFcPluginDynamic) {
  expect_saved_layer(fully_connected, fully_connected_0_1, {0, 0});
}

TEST(ReleasedPluginState, OfWeightOnlyGroupwiseQuantMatmul) {
  const Weights weights = groupwise_weights(7, DType::f16);
  const Node node = groupwise_node(weights, DType::f16, cpu, 3);
  const Operands operands(node, 4);
  const std::vector<float> expected = operands.expected(weights);
  Context context(node, engine_of(groupwise_0_1));
  EXPECT_EQ(operands.result(context), expected);
}

TEST(ReleasedPluginState, OfGemmAllReduce) {
  const Registration registration(0, cpu);
  const AllReduceLayer layer({DType::e2m1, DType::f16}, cpu, {0});
  Context context(layer.node, engine_of(all_reduce_0_1));
  EXPECT_EQ(layer.result(context, 4), layer.expected(4));
}

}  // namespace
}  // namespace garfish::tensorrt::testing
