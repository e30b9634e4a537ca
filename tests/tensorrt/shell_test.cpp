// What only the real shell can show: its names, and its calls in graphs.

#include <gmock/gmock.h>

#include <chrono>
#include <thread>

#include "tensorrt/all_reduce_layer.hpp"
#include "tensorrt/shell_driver.hpp"

namespace garfish::tensorrt::testing {
namespace {

namespace nv = nvinfer1;

TEST(TensorRtShell, KeepsTheNamesAndFieldsOfThePluginsThatItReplaces) {
  std::vector<std::string> found;
  for (nv::IPluginCreatorInterface* each : load_creators()) {
    auto* creator = static_cast<nv::IPluginCreatorV3One*>(each);
    std::string text = std::string(creator->getPluginNamespace()) + "::" + creator->getPluginName() + " " +
                       creator->getPluginVersion();
    const nv::PluginFieldCollection* fields = creator->getFieldNames();
    for (const nv::PluginField& field : std::span(fields->fields, fields->nbFields))
      text.append(" ").append(field.name);
    found.push_back(text);
  }
  using ::testing::StartsWith;
  EXPECT_THAT(
      found,
      ::testing::UnorderedElementsAre(
          StartsWith("tensorrt_llm::WeightOnlyGroupwiseQuantMatmul 1 type_id quant_algo group_size alpha"),
          StartsWith("tensorrt_llm::GemmAllReduce 1 type_a type_b type_d transa transb alpha group has_sfa "
                     "has_sfb alpha_is_ptr"),
          StartsWith("::CustomFCPluginDynamic 1 out_dims type_id W"),
          StartsWith("garfish::CustomFCPluginDynamic 1 out_dims type_id W"),
          StartsWith("garfish::WeightOnlyGroupwiseQuantMatmul 1 type_id"),
          StartsWith("garfish::GemmAllReduce 1 type_a"), StartsWith("::GarfishLinear 1")));
}

class GpuTensorRtShell : public garfish::testing::GpuTest {
 protected:
  static void launch(const Graph& graph, cudaStream_t stream) {
    check(cudaGraphLaunch(graph.get(), stream));
    check(cudaStreamSynchronize(stream));
  }

  /// Captures one call, and gives what each of two launches writes.
  static std::array<std::vector<float>, 2> replay(Context& context, const Operands& operands) {
    const OwnedStream stream = make_stream();
    operands.bind(context);
    const Graph graph = capture(stream.get(), [&] { context.enqueue(stream.get()); });
    std::array<std::vector<float>, 2> results;
    for (std::vector<float>& result : results) {
      operands.bind(context);
      launch(graph, stream.get());
      result = operands.y();
    }
    return results;
  }
};

TEST_F(GpuTensorRtShell, TheFirstCallCanBeCaptured) {
  for (const char* scheme : {"w4a16", "bf16"}) {
    const Weights weights = contiguous_weights({Scheme::parse(scheme), 256, 512});
    const Node node = linear_node(weights, DType::bf16, Device::cuda());
    const Operands operands(node, 5);
    Context context(node, build(node, {8}));
    const auto results = replay(context, operands);
    EXPECT_THAT(results, ::testing::Each(operands.expected(weights))) << scheme;
  }
}

TEST_F(GpuTensorRtShell, AGraphPacksConstantWeightsUntilACallHasRunOutsideOne) {
  const Weights first = groupwise_weights(0, DType::f16);
  const Node node = groupwise_node(first, DType::f16, Device::cuda(), 3).set("constant_weights", 1);
  const Operands operands(node, 5);
  Context context(node, build(node, {8}));
  const auto results = replay(context, operands);
  EXPECT_THAT(results, ::testing::Each(operands.expected(first)));

  const std::vector<float> second = operands.expected(change_scales(node, first, 1));
  EXPECT_EQ(operands.result(context), second);
  change_scales(node, first, 2);
  EXPECT_THAT(replay(context, operands), ::testing::Each(second));
}

TEST_F(GpuTensorRtShell, TheFirstAllReduceCanBeCapturedInEachType) {
  const Registration registration(0, Device::cuda());
  const OwnedStream stream = make_stream();
  for (const OperandTypes types : all_reduce_types) {
    if (!can_declare(types.operands)) continue;
    const AllReduceLayer layer(types, Device::cuda(), {0}, 1);
    Context context(layer.node, build(layer.node, {8}));
    layer.bind(context, 5);
    launch(capture(stream.get(), [&] { context.enqueue(stream.get()); }), stream.get());
    EXPECT_EQ(floats_of(layer.d(5)), layer.expected(5)) << name(types.operands);
  }
}

TEST_F(GpuTensorRtShell, CallsOfOneCommunicatorFollowEachOtherAcrossStreams) {
  const Registration registration(0, Device::cuda());
  const AllReduceLayer first(all_reduce_types.front(), Device::cuda(), {0}, 0);
  const AllReduceLayer second(all_reduce_types.front(), Device::cuda(), {0}, 1);
  Context early(first.node, build(first.node, {1}));
  Context late(second.node, build(second.node, {1}));
  const OwnedStream slow = make_stream();
  const OwnedStream fast = make_stream();
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  const auto link = [&](const OwnedStream& from, const OwnedStream& to) {
    check(cudaEventRecord(event, from.get()));
    check(cudaStreamWaitEvent(to.get(), event));
  };
  // Both write to one place, so the result shows which came last.
  const auto enqueue = [&] {
    link(slow, fast);
    const auto dawdle = [](void* /*data*/) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
    check(cudaLaunchHostFunc(slow.get(), dawdle, nullptr));
    early.enqueue(slow.get());
    late.enqueue(fast.get());
    link(fast, slow);
  };
  for (const bool in_graph : {false, true, true, false}) {
    first.bind(early, 1);
    late.bind(second.a(1), first.d(1));
    in_graph ? launch(capture(slow.get(), enqueue), slow.get()) : enqueue();
    check(cudaStreamSynchronize(slow.get()));
    EXPECT_EQ(floats_of(first.d(1)), second.expected(1)) << in_graph;
  }
  check(cudaEventDestroy(event));
}

TEST_F(GpuTensorRtShell, TheDefaultLayoutIsThatOfThisGpu) {
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  const Node node =
      groupwise_node(groupwise_weights(0, DType::f16), DType::f16, Device::cuda(), 0).remove("layout");
  EXPECT_EQ(build(node, {1}).state.given.text("layout") == "sm90", major == 9);
}

}  // namespace
}  // namespace garfish::tensorrt::testing
