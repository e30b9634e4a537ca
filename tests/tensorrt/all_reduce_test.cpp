// GemmAllReduce, as far as one rank can show it.

#include <gmock/gmock.h>

#include "support/allocations.hpp"
#include "tensorrt/all_reduce_layer.hpp"

namespace garfish::tensorrt::testing {
namespace {

using ::testing::HasSubstr;

constexpr OperandTypes halves = all_reduce_types.front();
constexpr OperandTypes fp4 = all_reduce_types.back();
constexpr std::int64_t most_tokens = AllReduceLayer::most_tokens;

class TensorRtAllReduce : public PluginTest {};
GARFISH_ON_EACH_DEVICE(TensorRtAllReduce);

TEST_P(TensorRtAllReduce, OneRankGivesThePlainProductInEachType) {
  const Registration registration(3, device());
  for (const OperandTypes types : all_reduce_types) {
    if (!can_declare(types.operands)) continue;
    for (const int variant : {0, 1, 2, 3}) {
      SCOPED_TRACE(::testing::Message()
                   << name(types.operands) << ", " << name(types.result) << ", " << variant);
      AllReduceLayer layer(types, device(), {3}, variant);
      Context context(layer.node, build(layer.node.set("constant_weights", variant / 2), {most_tokens}));
      for (const std::int64_t tokens : {most_tokens, std::int64_t{1}})
        EXPECT_EQ(layer.result(context, tokens), layer.expected(tokens));
    }
  }
}

TEST_P(TensorRtAllReduce, DeclaresItsTensors) {
  if (!can_declare(DType::e2m1)) GTEST_SKIP() << "this TensorRT has no FP4";
  const Node node = AllReduceLayer(fp4, device(), {5, 1, 2}, 1).node;
  const auto plugin = create(gemm_all_reduce, node.fields, device());
  std::vector<DType> dtypes(plugin->input_count() + plugin->output_count());
  for (std::size_t position = 0; position < dtypes.size(); ++position)
    dtypes[position] = plugin->dtype(position);
  using enum DType;
  EXPECT_THAT(dtypes, ::testing::ElementsAre(e2m1, e2m1, e4m3, e4m3, f32, bf16, bf16, bf16));

  auto shapes = node.shapes_for(unknown_extent);
  shapes[0] = {unknown_extent, node.inputs};
  const std::vector<Extent> d{{.axis = 0}, {node.outputs}};
  EXPECT_EQ(plugin->output_shape(0, views_of(shapes)), d);
  EXPECT_EQ(plugin->output_shape(1, views_of(shapes)), d);
  EXPECT_THAT(plugin->output_shape(2, views_of(shapes)), ::testing::ElementsAre(Extent{12}));
}

TEST_P(TensorRtAllReduce, TheBuilderNeedsNoOtherRankAndGetsNoResult) {
  AllReduceLayer layer(halves, device(), {0, 1}, 1);
  const auto shapes = layer.node.shapes_for(1);
  const auto plugin = create(gemm_all_reduce, layer.node.set_real("tuning_seconds", 0.2F).fields, device());
  plugin->configure(views_of(shapes), views_of(shapes));
  Context context(layer.node, *plugin, plugin->workspace_size(views_of(shapes)));
  layer.bind(context, 1);
  fill_random(layer.d(1), 1, 1);
  context.enqueue();
  EXPECT_THAT(floats_of(layer.d(1)), ::testing::Each(::testing::IsNan()));
  EXPECT_THAT(plugin->save().built.text("tactics"), HasSubstr("136x96"));
}

TEST_P(TensorRtAllReduce, RunningNeedsTheCommunicatorOfItsGroup) {
  const AllReduceLayer layer(halves, device(), {4});
  const Engine engine = build(layer.node, {most_tokens});
  const auto error_in = [&](Context& context, std::int64_t tokens) {
    return error_of([&] { static_cast<void>(layer.result(context, tokens)); });
  };
  const std::string missing = "no communicator is registered for the group [4] on " + device().name();
  const Registration of_another_group(2, device());
  Context context(layer.node, engine);
  EXPECT_THAT(error_in(context, 2), HasSubstr(missing));
  {
    const Registration registration({4}, {{}, device(), 2, AllReduceLayer::outputs});
    EXPECT_EQ(layer.result(context, 2), layer.expected(2));
    EXPECT_THAT(error_in(context, 3), HasSubstr("was made for at most [2, 136]"));
  }
  EXPECT_EQ(layer.result(context, 1), layer.expected(1));
  Context later(layer.node, engine);
  EXPECT_THAT(error_in(later, 2), HasSubstr(missing));
}

TEST_P(TensorRtAllReduce, ACommunicatorMustFitItsGroup) {
  const Communicator communicator({}, device(), 1, 1);
  const auto error_for = [&](const std::vector<std::int32_t>& group) {
    return error_of([&] { set_communicator(group, &communicator, device()); });
  };
  EXPECT_THAT(error_for({}), HasSubstr("the group is empty"));
  EXPECT_THAT(error_for({1, 0}), HasSubstr("the group is [0, 1], but the communicator's size is 1"));
}

TEST_P(TensorRtAllReduce, BadFieldsAndShapesFailTheBuildWithTheirCause) {
  const Node dense = AllReduceLayer(halves, device(), {0}).node;
  expect_refused(Node(dense).set("type_a", 0), "type_a is 0");
  expect_refused(Node(dense).set("type_b", 7), "type_b is 7 but must be 1 for f16");
  expect_refused(Node(dense).set("type_d", 7), "type_d is 7 but must be 1 for f16");
  expect_refused(Node(dense).set("transb", 0), "must be 0 and 1");
  expect_refused(Node(dense).remove("alpha"), "alpha is missing");
  expect_refused(Node(dense).remove("group"), "group is missing");
  expect_refused(Node(dense).set("group", -1), "has the rank -1");
  expect_refused(AllReduceLayer(halves, device(), {1, 0, 1}).node, "has the rank 1 twice");
  expect_refused(Node(dense).set("has_sfa", 1), "must be 1 for FP4, and otherwise 0");
  expect_refused(Node(dense).set("alpha_is_ptr", 1), "but the fields ask for 3");
  expect_refused(with_shape(dense, 0, {96, 136}), "but the weights take 136 inputs");
  expect_refused(with_shape(dense, 0, {unknown_extent, 96}), "two fixed dimensions");

  if (!can_declare(DType::e2m1)) return;
  const Node scaled = AllReduceLayer(fp4, device(), {0}, 1).node;
  expect_refused(Node(scaled).set("type_d", 0), "1 for f16 or 7 for bf16");
  expect_refused(Node(scaled).remove("has_sfb"), "must be 1 for FP4");
  expect_refused(with_shape(scaled, 0, {136, 88}), "FP4 takes multiples of 16");
  expect_refused(with_shape(scaled, 1, {4, 6}), "the scales of A are [4, 6], but their tiles fill 1024");
  expect_refused(with_shape(scaled, 2, {136, 6}), "the scales of B are [136, 6], but their tiles fill 2048");
  expect_refused(with_shape(scaled, 3, {2}), "alpha is [2] but must be one value");
}

TEST_P(TensorRtAllReduce, CallsAllocateNothing) {
  const Registration registration(0, device());
  const AllReduceLayer layer(can_declare(DType::e2m1) ? fp4 : halves, device(), {0});
  Context context(layer.node, build(layer.node, {4}));
  layer.bind(context, 3);
  const std::int64_t before = garfish::testing::allocation_count();
  context.enqueue();
  EXPECT_EQ(garfish::testing::allocation_count(), before);
  synchronize(device());
}

}  // namespace
}  // namespace garfish::tensorrt::testing
