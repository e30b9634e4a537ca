// What the tests of the plugins give them, and expect of them.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <string>
#include <vector>

#include "garfish/diagnostics.hpp"
#include "garfish/linear.hpp"
#include "support/environment.hpp"
#include "tensorrt/driver.hpp"

namespace garfish::tensorrt::testing {

class PluginTest : public garfish::testing::DeviceTest {
 protected:
  void SetUp() override {
    if (!can_drive(device()) && !device().is_cuda()) GTEST_SKIP() << "the shell takes the GPU";
    DeviceTest::SetUp();
  }
};

inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline void expect_refused(const Node& node, const std::string& cause) {
  EXPECT_THAT(error_of([&] { build(node, {4}); }), ::testing::HasSubstr(cause));
}

/// `input` does not count x.
inline Node with_shape(Node node, std::size_t input, const Dimensions& shape) {
  node.shapes.at(input) = shape;
  return node;
}

inline std::vector<float> floats_of(const ConstMatrix& contiguous) {
  const std::int64_t count = contiguous.rows * contiguous.columns;
  const Buffer host =
      copy_to(Device::cpu(), contiguous.data, size_of(contiguous.dtype, count), contiguous.device);
  std::vector<float> values(count);
  convert({host.data(), contiguous.dtype, {count}}, {values.data(), DType::f32, {count}});
  return values;
}

/// Makes every float NaN.
inline void poison(const Buffer& buffer) {
  const std::vector<char> bytes(buffer.size(), -1);
  copy(buffer.data(), buffer.device(), bytes.data(), Device::cpu(), bytes.size());
}

/// Seeded x for a node, and room for its y.
class Operands {
 public:
  Operands(const Node& node, std::int64_t tokens)
      : x_memory_(size_of(node.dtype, tokens * node.inputs), node.device),
        y_memory_(size_of(node.dtype, tokens * node.outputs), node.device),
        x_(x_memory_.data(), node.dtype, {tokens, node.inputs}, node.device),
        y_(y_memory_.data(), node.dtype, {tokens, node.outputs}, node.device) {
    fill_random(x_, 1, 1);
    synchronize(node.device);
  }

  [[nodiscard]] const Buffer& x_memory() const { return x_memory_; }
  [[nodiscard]] const Buffer& y_memory() const { return y_memory_; }

  void set_x(const void* values) const { copy(x_.data, x_.device, values, Device::cpu(), x_memory_.size()); }

  void bind(Context& context) const {
    poison(y_memory_);
    poison(context.workspace());
    context.bind(x_, y_);
  }

  [[nodiscard]] std::vector<float> y() const { return floats_of(y_); }

  [[nodiscard]] std::vector<float> result(Context& context, bool is_captured = false) const {
    bind(context);
    context.enqueue(nullptr, is_captured);
    return y();
  }

  [[nodiscard]] std::vector<float> expected(const Weights& weights,
                                            const TuningCache& cache = TuningCache::in_memory(),
                                            float alpha = 1) const {
    return expected(Linear(weights, x_.dtype, x_.device, {.cache = cache}), alpha);
  }

  [[nodiscard]] std::vector<float> expected(const Linear& layer, float alpha = 1) const {
    const Buffer workspace(layer.workspace_size(x_.rows), x_.device);
    poison(y_memory_);
    layer.forward(x_, y_, workspace.bytes(), nullptr, {.alpha = alpha});
    return y();
  }

 private:
  Buffer x_memory_;
  Buffer y_memory_;
  Matrix x_;
  Matrix y_;
};

/// Random weights as `linear_node` takes them.
inline Weights contiguous_weights(const LayerSpec& spec) {
  return Linear(sample_weights(spec, Device::cpu()), spec.activation_dtype, Device::cpu(),
                {.cache = TuningCache::in_memory()})
      .weights();
}

/// Random weights of 64 outputs and 256 inputs, with the parts that a quant_algo asks for.
inline Weights groupwise_weights(int algorithm, DType dtype, int group_size = 128) {
  const bool is_w4a8 = (algorithm & 8) != 0;
  Weights weights =
      sample_weights({.scheme = {(algorithm & 16) != 0 ? WeightType::int8 : WeightType::int4, group_size,
                                 (algorithm & 2) != 0 ? ZeroKind::offset : ZeroKind::symmetric,
                                 is_w4a8 ? InputRounding::fp8_static : InputRounding::none},
                      .outputs = 64,
                      .inputs = 256,
                      .activation_dtype = dtype,
                      .scale_dtype = is_w4a8 ? DType::f16 : dtype,
                      .has_pre_scale = (algorithm & 4) != 0,
                      .has_bias = (algorithm & 1) != 0,
                      .pre_scale_dtype = dtype},
                     Device::cpu());
  weights.input_scale = 1;
  return weights;
}

inline Node fully_connected_node(const ConstMatrix& values, DType dtype, Device device) {
  return Node(fully_connected, dtype, values.columns, values.rows, device)
      .set("out_dims", static_cast<int>(values.columns))
      .set({"W", float_field_type(values.dtype), values.data, values.rows * values.columns});
}

inline Weights small_weights() {
  return contiguous_weights({.scheme = {}, .outputs = 64, .inputs = 256});
}

inline std::vector<Node> node_of_each_kind(Device device) {
  const Weights dense = contiguous_weights({Scheme::parse("f16"), 32, 64, DType::f16});
  return {groupwise_node(groupwise_weights(7, DType::f16), DType::f16, device, 3).set("constant_weights", 1),
          fully_connected_node(dense.codes, DType::f16, device),
          linear_node(small_weights(), DType::bf16, device)};
}

/// Gives a groupwise node of quant_algo 0 other scales at the same address, and returns its weights then.
inline Weights change_scales(const Node& node, Weights weights, std::uint64_t seed) {
  const Buffer scales(node.tensors[1].size(), Device::cpu());
  const Matrix values(scales.data(), node.dtype, node.shapes[1]);
  fill_random(values, 0.01F, seed);
  copy(node.tensors[1].data(), node.device, scales.data(), Device::cpu(), scales.size());
  weights.scales = values.transposed();
  weights.owners.push_back(scales.owner());
  return weights;
}

}  // namespace garfish::tensorrt::testing
