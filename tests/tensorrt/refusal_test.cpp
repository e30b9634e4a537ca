// Fields, shapes and saved state that a plugin must refuse, each with its cause.

#include <gmock/gmock.h>

#include <cmath>

#include "tensorrt/calls.hpp"

namespace garfish::tensorrt::testing {
namespace {

using ::testing::HasSubstr;

class TensorRtRefusals : public PluginTest {};
GARFISH_ON_EACH_DEVICE(TensorRtRefusals);

TEST_P(TensorRtRefusals, TruncatedAndAlteredStateIsRefused) {
  for (const Node& node : node_of_each_kind(device())) {
    const Engine engine = build(node, {4});
    const auto error_with = [&](std::size_t part, const std::string& bytes) {
      std::array fields = engine.state.fields();
      fields.at(part).data = bytes.data();
      fields.at(part).length = std::ssize(bytes);
      return error_of([&] { restore(*node.kind, fields, device()); });
    };
    for (const std::size_t part : {0, 1}) {
      const std::string whole((part == 0 ? engine.state.given : engine.state.built).encoded());
      EXPECT_EQ(error_with(part, whole), "no error");
      for (std::size_t place = 0; place < whole.size(); place += 1 + place / 32) {
        std::string altered = whole;
        altered[place] = static_cast<char>(altered[place] ^ (1 << place % 8));
        ASSERT_THAT(error_with(part, altered), HasSubstr(place / 8 == 1 ? "has version" : "saved state"));
        ASSERT_THAT(error_with(part, whole.substr(0, place)), HasSubstr("saved state"));
      }
    }
    const PluginKind& other = node.kind == &garfish_linear ? fully_connected : garfish_linear;
    EXPECT_THAT(error_of([&] { restore(other, engine.state.fields(), device()); }), HasSubstr("no field"));
    EXPECT_THAT(error_of([&] { restore(*node.kind, node.fields.all(), device()); }), HasSubstr("lacks"));
    EXPECT_EQ(restore(*node.kind, engine.state.fields(), device())->save().built.encoded(),
              engine.state.built.encoded());
  }
}

TEST_P(TensorRtRefusals, BadFieldsFailTheBuildWithTheirCause) {
  const std::vector<Node> nodes = node_of_each_kind(device());
  const Node& groupwise = nodes[0];
  const Node& dense = nodes[1];
  const Node& linear = nodes[2];
  for (const Node& node : nodes) {
    expect_refused(Node(node).remove("type_id"), "type_id is missing");
    expect_refused(Node(node).set("type_id", 3), "type_id is 3");
    expect_refused(Node(node).set_real("type_id", 1), "must hold an integer");
    expect_refused(Node(node).set("bais\n", 1), "no field bais?");
    expect_refused(Node(node).set_real("tuning_seconds", -1), "tuning_seconds");
  }
  expect_refused(Node(groupwise).set("type_id", 0), "1 for f16 or 7 for bf16");
  expect_refused(Node(groupwise).set("quant_algo", 32), "from 0 to 31");
  expect_refused(Node(groupwise).set("quant_algo", 31), "cannot go with int8");
  expect_refused(Node(groupwise).set("quant_algo", 15).remove("alpha"), "alpha is missing");
  expect_refused(Node(groupwise).set("quant_algo", 15).set_real("alpha", NAN), "alpha is not finite");
  expect_refused(Node(groupwise).set("group_size", 48), "group size 48");
  expect_refused(Node(groupwise).set("layout", "sm70"), "one of row_major, plain, sm80, sm90");
  expect_refused(Node(groupwise).set("constant_weights", 2), "0 or 1");

  expect_refused(Node(dense).set("type_id", 7), "0 for f32 or 1 for f16");
  expect_refused(Node(dense).set("out_dims", 0), "must be positive");
  expect_refused(Node(dense).set("out_dims", 7), "no multiple of out_dims");
  expect_refused(Node(dense).set("W", 1).set("out_dims", 1), "must hold f32, f16 or bf16");

  const std::vector<float> infinite(128, INFINITY);
  expect_refused(Node(linear).set("scheme", "w3a16"), "w3a16");
  expect_refused(Node(linear).set("type_id", 0), "must be f16 or bf16");
  expect_refused(Node(linear).set("out_features", 65), "codes has 8192 elements but needs 8320");
  expect_refused(Node(linear).set("group_size", -1), "group size -1");
  expect_refused(Node(linear).remove("scales"), "scales is missing");
  expect_refused(Node(linear).set("zero_kind", "point"), "zeros is missing");
  expect_refused(Node(linear).set("zeros", 1), "needs a zero_kind");
  expect_refused(Node(linear).set("input_rounding", "fp8_static").remove("input_scale"),
                 "input_scale is missing");
  expect_refused(Node(linear).set({"scales", FieldType::f32, infinite.data(), 128}), "not finite");
}

TEST_P(TensorRtRefusals, BadShapesFailTheBuildWithTheirCause) {
  const std::vector<Node> nodes = node_of_each_kind(device());
  for (Node node : nodes) {
    ++node.inputs;
    expect_refused(node, "but the weights take");
    node.shapes.emplace_back(1, 1);
    expect_refused(node, "but the fields ask for");
  }
  const Node& groupwise = nodes[0];
  expect_refused(with_shape(groupwise, 0, {256, 1}),
                 "the pre-scale is [256, 1] but must be [256] or [1, 256]");
  expect_refused(with_shape(groupwise, 1, {256, unknown_extent}), "two fixed dimensions");
  expect_refused(with_shape(groupwise, 1, {192, 16}), "multiple of the group size");
  expect_refused(with_shape(groupwise, 1, {48, 16}).set("group_size", 16), "multiples of 32");
  expect_refused(with_shape(groupwise, 2, {64, 2}), "scales is [64, 2] but must be [2, 64]");
  expect_refused(with_shape(groupwise, 3, {1, 64}), "zeros is [1, 64]");
  expect_refused(with_shape(groupwise, 4, {4}), "the bias is [4]");

  const auto dense = create(fully_connected, nodes[1].fields, device());
  EXPECT_THAT(error_of([&] { static_cast<void>(dense->output_shape(0, views_of({{4, 32}}))); }),
              HasSubstr("[S, B, K, 1, 1]"));
  const auto loaded = restore(groupwise_matmul, build(nodes[0], {4}).state.fields(), device());
  EXPECT_THAT(
      error_of([&] { loaded->reshape(views_of({{4, 128}, {128}, {128, 16}, {1, 64}, {1, 64}, {64}})); }),
      HasSubstr("was built for 64 by 256"));
}

TEST(TensorRtLogic, MalformedFieldsAreRefusedBeforeTheyAreRead) {
  const std::int64_t large = std::int64_t{1} << 40;
  const Field field{"a", FieldType::int64, &large, 1};
  const auto error_for = [](const std::vector<Field>& fields) {
    return error_of([&] { static_cast<void>(Fields(fields).integer("a")); });
  };
  EXPECT_THAT(error_for({field}), HasSubstr("out of range"));
  EXPECT_THAT(error_for({field, field}), HasSubstr("given twice"));
  EXPECT_THAT(error_for({{"a", FieldType::int32, &large, 2}}), HasSubstr("has 2 elements but needs 1"));
  EXPECT_THAT(error_for({{"a", FieldType::int32, nullptr, 1}}), HasSubstr("has no data"));
  EXPECT_THAT(error_for({{"a", FieldType::int32, &large, -1}}), HasSubstr("a length of -1"));
  EXPECT_THAT(error_for({{"a", FieldType::int32, &large, 1 << 30}}), HasSubstr("an engine can hold"));
}

}  // namespace
}  // namespace garfish::tensorrt::testing
