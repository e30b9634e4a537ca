// Plays TensorRT's part. One program links direct_driver.cpp, and so tests the plugins' logic alone. Another
// links shell_driver.cpp, and so runs the same tests through libgarfish_tensorrt.so.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "garfish/communicator.hpp"
#include "garfish/raw_layout.hpp"
#include "garfish/weights.hpp"
#include "plugin.hpp"

namespace garfish::tensorrt::testing {

/// The shell chooses its device itself.
bool can_drive(Device device);
/// TensorRT has FP4 from 10.8 on.
bool can_declare(DType dtype);
std::unique_ptr<Plugin> create(const PluginKind& kind, const Fields& fields, Device device);
std::unique_ptr<Plugin> restore(const PluginKind& kind, std::span<const Field> saved, Device device);
/// A null one withdraws it.
void set_communicator(std::span<const std::int32_t> group, const Communicator* communicator, Device device);

/// All that this process has logged.
inline std::vector<std::string> warnings;

using Dimensions = std::vector<std::int64_t>;

inline std::vector<Shape> views_of(const std::vector<Dimensions>& shapes) {
  return {shapes.begin(), shapes.end()};
}

inline Buffer copy_to(Device device, const void* data, std::size_t size, Device from = {}) {
  Buffer buffer(size, device);
  copy(buffer.data(), device, data, from, size);
  return buffer;
}

inline std::size_t size_of(DType dtype, std::int64_t count) {
  return static_cast<std::size_t>(count * bit_width(dtype) / 8);
}

/// A plugin in a network, with all its inputs but x.
struct Node {
  const PluginKind* kind = nullptr;
  DType dtype = DType::f16;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  Device device;
  Fields fields{{}};
  std::vector<Dimensions> shapes = {};
  std::vector<Buffer> tensors = {};

  Node(const PluginKind& plugin, DType type, std::int64_t n, std::int64_t k, Device location)
      : kind(&plugin), dtype(type), outputs(n), inputs(k), device(location) {
    set("type_id", type_code(dtype)).set("tuning_seconds", 0);
  }

  Node& set(const Field& field) {
    fields = fields.with(field);
    return *this;
  }
  Node& set(std::string_view name, std::int32_t value) { return set({name, FieldType::int32, &value, 1}); }
  Node& set(std::string_view name, std::string_view value) { return set(Field::text(name, value)); }
  Node& set_real(std::string_view name, float value) { return set({name, FieldType::f32, &value, 1}); }
  Node& remove(std::string_view name) { return set(Field{name}); }

  void add_input(Dimensions shape, Buffer tensor) {
    shapes.push_back(std::move(shape));
    tensors.push_back(std::move(tensor));
  }

  [[nodiscard]] std::vector<Dimensions> shapes_for(std::int64_t tokens) const {
    std::vector<Dimensions> all{kind == &fully_connected ? Dimensions{tokens, 1, inputs, 1, 1}
                                                         : Dimensions{1, tokens, inputs}};
    all.insert(all.end(), shapes.begin(), shapes.end());
    return all;
  }
};

/// For contiguous weights on the host, with unsigned codes.
inline Node linear_node(const Weights& weights, DType dtype, Device device) {
  constexpr std::array zero_kinds{"symmetric", "point", "offset"};
  constexpr std::array roundings{"none",          "fp8_static", "fp8_per_token",
                                 "fp8_per_group", "nvfp4",      "fp8_per_group_pow2"};
  const Scheme& scheme = weights.scheme;
  Node node(garfish_linear, dtype, weights.outputs(), weights.inputs(), device);
  node.set("out_features", static_cast<int>(node.outputs))
      .set("in_features", static_cast<int>(node.inputs))
      .set("scheme", scheme.name())
      .set("group_size", scheme.group_size)
      .set("group_outputs", scheme.group_outputs)
      .set("zero_kind", zero_kinds.at(static_cast<int>(scheme.zero_kind)))
      .set("input_rounding", roundings.at(static_cast<int>(scheme.input_rounding)))
      .set_real("input_scale", weights.input_scale);
  const auto add = [&](std::string_view name, const ConstMatrix& part) {
    const std::int64_t count = part.rows * part.columns;
    if (bit_width(part.dtype) <= 8) {
      node.set({name, FieldType::int8, part.data, count * bit_width(part.dtype) / 8});
    } else {
      node.set({name, part.dtype == DType::int32 ? FieldType::int32 : float_field_type(part.dtype), part.data,
                count});
    }
  };
  add("codes", weights.codes);
  add("scales", weights.scales);
  add("zeros", weights.zeros);
  add("pre_scale", weights.pre_scale);
  add("bias", weights.bias);
  add("channel_scale", weights.channel_scale);
  add("input_order", weights.input_order);
  return node;
}

inline constexpr std::array<std::string_view, 4> layout_names{"row_major", "plain", "sm80", "sm90"};

/// For weights on the host that TensorRT-LLM's plugin can express, and an index into `layout_names`.
inline Node groupwise_node(const Weights& weights, DType dtype, Device device, int layout) {
  const Scheme& scheme = weights.scheme;
  const bool is_w4a8 = scheme.input_rounding != InputRounding::none;
  Node node(groupwise_matmul, dtype, weights.outputs(), weights.inputs(), device);
  int algorithm = (is_w4a8 ? 8 : 0) + (scheme.weight_bits() == 8 ? 16 : 0);
  const auto add = [&](const ConstMatrix& part, int bit) {
    if (part.data == nullptr) return;
    algorithm += bit;
    const Buffer values(size_of(part.dtype, part.rows * part.columns), Device::cpu());
    convert(part, {values.data(), part.dtype, {part.rows, part.columns}});
    node.add_input({part.rows, part.columns}, copy_to(device, values.data(), values.size()));
  };
  const Buffer raw(size_of(scheme.dtype(), node.outputs * node.inputs), Device::cpu());
  to_raw_layout(weights.codes, static_cast<RawLayout>(is_w4a8 && layout >= 2 ? layout + 2 : layout),
                raw.bytes());

  add(weights.pre_scale, 4);
  node.add_input({node.inputs, node.outputs * scheme.weight_bits() / 16},
                 copy_to(device, raw.data(), raw.size()));
  add(weights.scales.transposed(), 0);
  add(weights.zeros.transposed(), 2);
  add(weights.bias, 1);
  return node.set("quant_algo", algorithm)
      .set("group_size", scheme.group_size)
      .set_real("alpha", 1)
      .set("layout", layout_names.at(layout));
}

struct Engine {
  SavedState state;
  std::size_t workspace_size = 0;
};

/// Takes a node through the builder's steps, with a clone for each profile's most tokens.
inline Engine build(const Node& node, const Dimensions& profiles) {
  const std::unique_ptr<Plugin> plugin = create(*node.kind, node.fields, node.device);
  static_cast<void>(plugin->output_shape(0, views_of(node.shapes_for(unknown_extent))));
  std::size_t workspace_size = 0;
  for (const std::int64_t most : profiles) {
    const std::unique_ptr<Plugin> clone = plugin->clone();
    clone->configure(views_of(node.shapes_for(1)), views_of(node.shapes_for(most)));
    workspace_size = std::max(workspace_size, clone->workspace_size(views_of(node.shapes_for(most))));
  }
  return {plugin->save(), workspace_size};
}

/// An execution context. It reads the node's tensors when it runs.
class Context {
 public:
  Context(const Node& node, const Plugin& plugin, std::size_t workspace_size)
      : node_(node), plugin_(plugin.attach()), workspace_(workspace_size, node.device) {}

  Context(const Node& node, const Engine& engine)
      : Context(node, *restore(*node.kind, engine.state.fields(), node.device), engine.workspace_size) {}

  void bind(const ConstMatrix& x, const Matrix& y) {
    plugin_->reshape(views_of(node_.shapes_for(x.rows)));
    inputs_ = {x.data};
    for (const Buffer& tensor : node_.tensors) inputs_.push_back(tensor.data());
    outputs_[0] = y.data;
  }

  void enqueue(Stream stream = nullptr, bool is_captured = false) {
    plugin_->run({inputs_.data(), outputs_.data(), workspace_.data(), stream, is_captured});
  }

  [[nodiscard]] const Buffer& workspace() const { return workspace_; }

 private:
  const Node& node_;
  std::unique_ptr<Plugin> plugin_;
  Buffer workspace_;
  std::vector<const void*> inputs_;
  std::array<void*, 3> outputs_{};  ///< No plugin may touch any but the first.
};

}  // namespace garfish::tensorrt::testing
