// Each plugin through TensorRT's life cycle: create, configure, serialize, recreate, attach, reshape, run.

#include <gmock/gmock.h>
#include <malloc.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>

#include "support/allocations.hpp"
#include "support/hex.hpp"
#include "tensorrt/calls.hpp"

namespace garfish::tensorrt::testing {
namespace {

using garfish::testing::from_hex;
using garfish::testing::outside_data;
using ::testing::Contains;
using ::testing::HasSubstr;

class TensorRt : public PluginTest {};
GARFISH_ON_EACH_DEVICE(TensorRt);

void expect_same_as_linear(const Node& node, const Weights& weights, float alpha = 1) {
  Context context(node, build(node, {4, 70}));
  for (const std::int64_t tokens : {70, 3}) {
    const Operands operands(node, tokens);
    const std::vector<float> expected = operands.expected(weights, TuningCache::in_memory(), alpha);
    EXPECT_EQ(operands.result(context), expected) << tokens << " tokens";
  }
}

TEST_P(TensorRt, GroupwiseMatchesTheGoldenProductsInEachLayout) {
  const auto path = outside_data("operators/groupwise_matmul.json");
  if (!path) GTEST_SKIP() << "GARFISH_TEST_DATA has no operators/groupwise_matmul.json";
  const nlohmann::json cases = nlohmann::json::parse(std::ifstream(*path));
  ASSERT_EQ(cases.size(), 4);
  for (const nlohmann::json& entry : cases) {
    const int algorithm = entry["quant_algo"];
    const DType dtype = entry["dtype"] == "fp16" ? DType::f16 : DType::bf16;
    const std::int64_t n = entry["N"];
    const std::int64_t k = entry["K"];
    const std::int64_t groups = k / entry["group_size"].get<int>();
    const std::string row_major = from_hex(entry["q_row_major"]);
    const ConstMatrix codes(row_major.data(), (algorithm & 16) != 0 ? DType::int8 : DType::int4, {k, n});
    std::istringstream text(entry["y"].get<std::string>());
    const std::vector<float> answers{std::istream_iterator<float>(text), {}};
    // A small part of a typical output, and of what rounding the activations to FP8 changes.
    const float squares = std::inner_product(answers.begin(), answers.end(), answers.begin(), 0.0F);
    const float tolerance = std::sqrt(squares / static_cast<float>(answers.size())) / 32;

    for (int layout = 0; layout < 4; ++layout) {
      std::string raw = row_major;
      to_raw_layout(codes.transposed(),
                    static_cast<RawLayout>((algorithm & 8) != 0 && layout >= 2 ? layout + 2 : layout),
                    std::as_writable_bytes(std::span(raw)));
      Node node(groupwise_matmul, dtype, n, k, device());
      const auto add = [&](const char* key, const Dimensions& shape) {
        if (!entry.contains(key)) return;
        const std::string bytes = from_hex(entry[key]);
        node.add_input(shape, copy_to(device(), bytes.data(), bytes.size()));
      };
      add("pre_scale", {k});
      node.add_input({k, std::ssize(raw) / k / 2}, copy_to(device(), raw.data(), raw.size()));
      add("scales", {groups, n});
      add("zeros", {groups, n});
      add("bias", {n});
      node.set("quant_algo", algorithm).set("group_size", entry["group_size"].get<int>());
      node.set_real("alpha", entry["alpha"]).set("layout", layout_names.at(layout));

      const Operands operands(node, entry["M"]);
      operands.set_x(from_hex(entry["x"]).data());
      for (const int is_constant : {0, 1}) {
        Context context(node, build(node.set("constant_weights", is_constant), {8}));
        EXPECT_THAT(operands.result(context), ::testing::Pointwise(::testing::FloatNear(tolerance), answers))
            << "quant_algo " << algorithm << ", " << layout_names.at(layout);
      }
    }
  }
}

TEST_P(TensorRt, GroupwiseReadsThePreprocessorsOwnBytes) {
  const auto path = outside_data("operators/weight_layouts.json");
  if (!path) GTEST_SKIP() << "GARFISH_TEST_DATA has no operators/weight_layouts.json";
  const nlohmann::json cases = nlohmann::json::parse(std::ifstream(*path));
  ASSERT_EQ(cases.size(), 3);
  for (const nlohmann::json& entry : cases) {
    const std::int64_t n = entry["N"];
    const std::int64_t k = entry["K"];
    Scheme scheme = Scheme::parse(entry["mode"].get<std::string>());
    if (entry["mode"] == "w4a8") scheme.input_rounding = InputRounding::fp8_static;
    Weights weights = sample_weights({scheme, n, k, DType::f16, DType::f16}, Device::cpu());
    const std::string row_major = from_hex(entry["row_major"]);
    weights.codes =
        ConstMatrix(row_major.data(), scheme.weight_bits() == 8 ? DType::int8 : DType::int4, {k, n})
            .transposed();
    weights.input_scale = 1;
    for (int layout = 0; layout < 4; ++layout) {
      Node node = groupwise_node(weights, DType::f16, device(), layout);
      const std::string raw = from_hex(entry[std::string(layout_names.at(layout))]);
      node.tensors[0] = copy_to(device(), raw.data(), raw.size());
      expect_same_as_linear(node, weights);
    }
  }
}

TEST_P(TensorRt, GroupwiseTakesEveryValidAlgorithmAndGroupSize) {
  for (int algorithm = 0; algorithm < 24; ++algorithm) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      SCOPED_TRACE(::testing::Message() << "quant_algo " << algorithm << ", " << name(dtype));
      const bool is_w4a8 = (algorithm & 8) != 0;
      const int group_size = std::array{128, 64, 32, 16, 256, 0, 128}.at(algorithm % 7);
      const Weights weights = groupwise_weights(algorithm, dtype, group_size);
      Node node = groupwise_node(weights, dtype, device(), algorithm % 4);
      node.set_real("alpha", 0.75F).set("constant_weights", (algorithm + static_cast<int>(dtype)) % 2);
      expect_same_as_linear(node, weights, is_w4a8 ? 0.75F : 1);
    }
  }
}

TEST_P(TensorRt, GroupwiseFollowsChangingWeightsAndHintsOnce) {
  const Weights weights = groupwise_weights(0, DType::f16);
  const Node node = groupwise_node(weights, DType::f16, device(), 2);
  const Engine engine = build(node, {8});
  const Operands operands(node, 5);
  for (Context context(node, engine); const std::uint64_t seed : {1, 2}) {
    const std::vector<float> expected = operands.expected(change_scales(node, weights, seed));
    EXPECT_EQ(operands.result(context), expected);
  }
  const Context another(node, engine);
  EXPECT_THAT(warnings, Contains(HasSubstr("constant_weights")).Times(1));
}

TEST_P(TensorRt, ConstantWeightsArePackedOnceForAllContextsButNotByTheBuilder) {
  const Weights first = groupwise_weights(0, DType::f16);
  const Node node = groupwise_node(first, DType::f16, device(), 2).set("constant_weights", 1);
  const Operands operands(node, 5);
  const auto shapes = node.shapes_for(5);
  const auto built = create(*node.kind, node.fields, device());
  built->configure(views_of(shapes), views_of(shapes));
  const std::size_t workspace_size = built->workspace_size(views_of(shapes));
  Context timed(node, *built, workspace_size);
  EXPECT_EQ(operands.result(timed), operands.expected(first));
  const Weights second = change_scales(node, first, 1);
  EXPECT_EQ(operands.result(timed), operands.expected(second));

  const auto loaded = restore(*node.kind, built->save().fields(), device());
  Context one(node, *loaded, workspace_size);
  Context other(node, *loaded->clone(), workspace_size);
  EXPECT_EQ(operands.result(one), operands.expected(second));
  change_scales(node, first, 2);
  EXPECT_EQ(operands.result(one), operands.expected(second));
  EXPECT_EQ(operands.result(other), operands.expected(second));
}

TEST_P(TensorRt, ClonesMayServeLayersOfDifferentShapes) {
  const std::array weights{groupwise_weights(0, DType::bf16), sample_weights({{}, 32, 128}, Device::cpu())};
  const auto plugin =
      create(groupwise_matmul, groupwise_node(weights[0], DType::bf16, device(), 0).fields, device());
  for (const Weights& each : weights) {
    const Node node = groupwise_node(each, DType::bf16, device(), 0);
    const auto shapes = node.shapes_for(2);
    const auto clone = plugin->clone();
    clone->configure(views_of(shapes), views_of(shapes));
    Context context(node, {clone->save(), clone->workspace_size(views_of(shapes))});
    const Operands operands(node, 2);
    EXPECT_EQ(operands.result(context), operands.expected(each));
  }
}

TEST_P(TensorRt, FullyConnectedTakesItsWeightsAsInputsByOutputs) {
  const std::array<float, 6> values{1, 2, 3, 4, 5, 2051};  // f16 has 2050 and 2052.
  const std::array<float, 4> x{1, 0, -2, 1};
  for (const DType given : {DType::f32, DType::f16}) {
    for (const DType dtype : {DType::f32, DType::f16}) {
      std::array<float, 6> memory{};
      const Matrix weights(memory.data(), given, {2, 3});
      convert({values.data(), DType::f32, {2, 3}}, weights);
      const Node node = fully_connected_node(weights, dtype, device());
      const Engine engine = build(node, {2});
      EXPECT_EQ(engine.state.given.at("W").type, float_field_type(dtype));

      const Operands operands(node, 2);
      convert({x.data(), DType::f32, {2, 2}}, {memory.data(), dtype, {2, 2}});
      operands.set_x(memory.data());
      Context context(node, engine);
      const float last = given == DType::f32 && dtype == DType::f32 ? 2045 : 2046;
      EXPECT_THAT(operands.result(context), ::testing::ElementsAre(1, 2, 3, 2, 1, last));
    }
  }
}

TEST_P(TensorRt, GarfishLinearTakesEveryScheme) {
  std::vector<LayerSpec> specs;
  for (const char* each : {"w4a16", "w8a16", "w4a8", "w4a8-fast", "fp8", "fp8a16", "nvfp4", "nvfp4a16",
                           "mxfp4a16", "f32", "tf32", "f16", "bf16"}) {
    LayerSpec spec{.scheme = Scheme::parse(each), .outputs = 136, .inputs = 256, .has_bias = true};
    if (spec.scheme.is_dense()) spec.activation_dtype = spec.scheme.dtype();
    if (spec.scheme.dtype() == DType::e2m1)
      spec.scale_dtype = spec.scheme.weight_type == WeightType::nvfp4 ? DType::e4m3 : DType::e8m0;
    specs.push_back(spec);
  }
  specs.push_back({.scheme = {WeightType::int4, 32, ZeroKind::point},
                   .outputs = 40,
                   .inputs = 200,
                   .activation_dtype = DType::f16,
                   .has_pre_scale = true,
                   .has_channel_scale = true,
                   .order_length = 256});
  specs.push_back({{WeightType::int8, 0, ZeroKind::offset}, 40, 200, DType::f16, DType::f32});
  specs.push_back({{WeightType::int4, 128, ZeroKind::symmetric, InputRounding::fp8_static}, 64, 256});
  specs.push_back({{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128}, 256, 256});
  for (const LayerSpec& spec : specs) {
    SCOPED_TRACE(spec.scheme.name());
    const Weights weights = contiguous_weights(spec);
    expect_same_as_linear(linear_node(weights, spec.activation_dtype, device()), weights);
  }
}

TEST_P(TensorRt, GarfishLinearStartsEachRowOfCodesOnAByte) {
  const std::array<std::uint8_t, 4> codes{0xA9, 0x0B, 0x67, 0x05};  // 1, 2, 3 and -1, -2, -3.
  const std::array<float, 2> scales{1, 2};
  const std::array<std::uint16_t, 3> ones{0x3C00, 0x3C00, 0x3C00};
  Node node(garfish_linear, DType::f16, 2, 3, device());
  node.set("out_features", 2)
      .set("in_features", 3)
      .set({"scheme", FieldType::text, "w4a16", sizeof("w4a16")});
  node.set({"codes", FieldType::bytes, codes.data(), 4}).set({"scales", FieldType::f32, scales.data(), 2});
  Context context(node, build(node, {1}));
  const Operands operands(node, 1);
  operands.set_x(ones.data());
  EXPECT_THAT(operands.result(context), ::testing::ElementsAre(6, -12));
}

TEST_P(TensorRt, OutputsKeepTheLeadingExtentsOfX) {
  for (const Node& node : node_of_each_kind(device())) {
    const auto plugin = create(*node.kind, node.fields, device());
    EXPECT_EQ(plugin->input_count(), node.shapes.size() + 1);
    EXPECT_EQ(plugin->output_count(), 1);
    EXPECT_EQ(plugin->dtype(plugin->input_count()), node.dtype);
    const std::vector<Extent> expected = node.kind == &fully_connected
                                             ? std::vector<Extent>{{.axis = 0}, {1}, {node.outputs}, {1}, {1}}
                                             : std::vector<Extent>{{1}, {.axis = 1}, {node.outputs}};
    EXPECT_EQ(plugin->output_shape(0, views_of(node.shapes_for(unknown_extent))), expected);
  }
}

TEST_P(TensorRt, ACallMayHaveNoTokensButNotMoreThanItsProfile) {
  for (const Node& node : node_of_each_kind(device())) {
    Context context(node, build(node, {4}));
    EXPECT_THAT(Operands(node, 0).result(context), ::testing::IsEmpty());
    EXPECT_THAT(error_of([&] { Operands(node, 5).bind(context); }), HasSubstr("reaches 5 tokens"));
  }
}

TEST_P(TensorRt, TacticsTravelInTheEngine) {
  const Weights weights = contiguous_weights({Scheme::parse("f16"), 128, 128, DType::f16});
  const Weights transposed = Weights::dense(weights.codes.transposed());
  const Node node =
      fully_connected_node(weights.codes, DType::f16, device()).set_real("tuning_seconds", 0.3F);
  const Engine engine = build(node, {1});
  const TuningCache cache = TuningCache::from_bytes(engine.state.built.text("tactics"));
  EXPECT_TRUE(Linear(transposed, DType::f16, device(), {.cache = cache}).is_tuned(1));
  const Operands operands(node, 1);
  Context context(node, engine);
  EXPECT_EQ(operands.result(context), operands.expected(transposed, cache));
  if (device().is_cuda()) return;

  const std::size_t logged = warnings.size();
  set_cpu_threads(cpu_threads() + 1);  // Which makes it another machine to the tuner.
  Context elsewhere(node, engine);
  EXPECT_EQ(operands.result(elsewhere), operands.expected(transposed));
  set_cpu_threads(0);
  EXPECT_EQ(warnings.size(), logged + 1);
}

TEST_P(TensorRt, ALayerThatOutgrowsTheEnginesWorkspaceBringsItsOwn) {
  const Weights weights = groupwise_weights(4, DType::f16);
  const Node node = groupwise_node(weights, DType::f16, device(), 3);
  Engine engine = build(node, {8});
  const std::array<std::int64_t, 2> smaller{8, 16};
  engine.state.built = engine.state.built.with({"reserved", FieldType::int64, smaller.data(), 2});
  engine.workspace_size = 16;
  Context context(node, engine);
  const Operands operands(node, 8);
  EXPECT_EQ(operands.result(context), operands.expected(weights));
  EXPECT_THAT(warnings, Contains(HasSubstr("allocates its own")));
}

TEST(TensorRtCalls, TakeATacticThatFitsTheEnginesWorkspace) {
  if (!can_drive(Device::cpu())) GTEST_SKIP() << "the shell takes the GPU";
  constexpr std::int64_t tokens = 70;
  const Weights weights = contiguous_weights({{}, 128, 256});
  const Linear layer(weights, DType::bf16, Device::cpu(), {.cache = TuningCache::in_memory()});
  const Linear leanest =
      layer.with_tactic(std::ranges::min(layer.tactics(tokens), {}, [&](const Tactic& tactic) {
        return layer.with_tactic(tactic).workspace_size(tokens);
      }));
  const Node node = linear_node(weights, DType::bf16, Device::cpu());
  Engine engine = build(node, {tokens});
  ASSERT_LT(leanest.workspace_size(tokens), engine.workspace_size);
  engine.workspace_size = leanest.workspace_size(tokens);
  const std::array smaller{tokens, static_cast<std::int64_t>(engine.workspace_size)};
  engine.state.built = engine.state.built.with({"reserved", FieldType::int64, smaller.data(), 2});

  Context context(node, engine);
  EXPECT_THAT(warnings, Contains(HasSubstr("takes slower tactics")));
  const Operands operands(node, tokens);
  EXPECT_EQ(operands.result(context), operands.expected(leanest));
}

TEST(TensorRtCalls, AllocateNothing) {
  if (!can_drive(Device::cpu())) GTEST_SKIP() << "the shell takes the GPU";
  for (const Node& node : node_of_each_kind(Device::cpu())) {
    Context context(node, build(node, {4}));
    const Operands operands(node, 3);
    operands.bind(context);
    const std::int64_t before = garfish::testing::allocation_count();
    context.enqueue();
    context.enqueue();
    EXPECT_EQ(garfish::testing::allocation_count(), before) << node.kind->name;
  }
}

TEST(TensorRtClones, ShareOneCopyOfTheWeights) {
  if (!can_drive(Device::cpu())) GTEST_SKIP() << "the shell takes the GPU";
  const Weights weights = contiguous_weights({Scheme::parse("f32"), 512, 512, DType::f32});
  const Node node = fully_connected_node(weights.codes, DType::f32, Device::cpu());
  const auto loaded = restore(fully_connected, build(node, {1}).state.fields(), Device::cpu());
  const auto bytes_in_use = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const std::size_t before = bytes_in_use();
  const std::array clones{loaded->clone(), loaded->attach(), loaded->clone()->attach()};
  EXPECT_LT(bytes_in_use(), before + size_of(DType::f32, node.outputs * node.inputs) / 8);
}

TEST(TensorRtLogic, TheDefaultLayoutFollowsTheDeviceThatBuildsTheEngine) {
  const Weights weights = groupwise_weights(0, DType::f16);
  for (const auto& [capability, layout] :
       {std::pair{80, 2}, {89, 2}, {90, 3}, {100, 1}, {103, 1}, {120, 2}}) {
    const Node node =
        groupwise_node(weights, DType::f16, {}, layout).remove("layout").set("constant_weights", 1);
    const auto shapes = node.shapes_for(2);
    const auto built = groupwise_matmul.create(node.fields.all(), {{}, capability});
    built->configure(views_of(shapes), views_of(shapes));
    const auto loaded = groupwise_matmul.restore(built->save().fields(), {{}, 86});
    Context context(node, *loaded, built->workspace_size(views_of(shapes)));
    const Operands operands(node, 2);
    EXPECT_EQ(operands.result(context), operands.expected(weights)) << capability;
  }
}

TEST(TensorRtLogic, WhatACapturedCallPacksIsNotKept) {
  const Weights first = groupwise_weights(0, DType::f16);
  const Node node = groupwise_node(first, DType::f16, {}, 0).set("constant_weights", 1);
  const auto shapes = node.shapes_for(2);
  const auto built = groupwise_matmul.create(node.fields.all(), {});
  built->configure(views_of(shapes), views_of(shapes));
  Context context(node, *groupwise_matmul.restore(built->save().fields(), {}),
                  built->workspace_size(views_of(shapes)));
  const Operands operands(node, 2);
  EXPECT_EQ(operands.result(context, true), operands.expected(first));
  const Weights second = change_scales(node, first, 1);
  EXPECT_EQ(operands.result(context), operands.expected(second));
}

}  // namespace
}  // namespace garfish::tensorrt::testing
