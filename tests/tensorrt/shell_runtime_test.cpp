// The plugins in TensorRT itself, where it is installed.

#include <NvInfer.h>
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <link.h>

#include <deque>

#include "tensorrt/all_reduce_layer.hpp"
#include "tensorrt/shell_driver.hpp"
#include "tensorrt_types.hpp"

namespace garfish::tensorrt::testing {
namespace {

namespace nv = nvinfer1;

template <class Pointer>
Pointer made(Pointer pointer) {
  if (pointer == nullptr) refuse("TensorRT failed: ", logger().error);
  return pointer;
}

/// Takes the full runtime from the loader's path, or else the lean one.
class TensorRtRuntime : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const std::string stem : {"libnvinfer.so.", "libnvinfer_lean.so."}) {
      runtime_ = dlopen((stem + std::to_string(NV_TENSORRT_MAJOR)).c_str(), RTLD_NOW);
      if (runtime_ != nullptr) return;
    }
    GTEST_SKIP() << "TensorRT " << NV_TENSORRT_MAJOR << " is not on the library path";
  }

  void TearDown() override {
    if (plugins_ != nullptr) registry().deregisterLibrary(plugins_);
    for (nv::IPluginCreatorInterface* each : stand_ins) registry().deregisterCreator(*each);
  }

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(runtime_, name));
  }

  [[nodiscard]] nv::IPluginRegistry& registry() const {
    return *find<decltype(getPluginRegistry)>("getPluginRegistry")();
  }

  void load_plugins() {
    link_map* library = nullptr;  // TensorRT does not search this program's folders.
    ASSERT_EQ(dlinfo(made(dlopen(plugin_library, RTLD_NOW)), RTLD_DI_LINKMAP, static_cast<void*>(&library)),
              0);
    plugins_ = made(registry().loadLibrary(library->l_name));
  }

  std::vector<nv::IPluginCreatorInterface*> stand_ins;

 private:
  void* runtime_ = nullptr;
  nv::IPluginRegistry::PluginLibraryHandle plugins_ = nullptr;
};

TEST_F(TensorRtRuntime, LoadsAndRegistersThePlugins) {
  load_plugins();
  for (const PluginKind* kind : {&garfish_linear, &groupwise_matmul, &gemm_all_reduce, &fully_connected}) {
    auto* creator =
        static_cast<nv::IPluginCreatorV3One*>(registry().getCreator(kind->name, "1", kind->name_space));
    ASSERT_NE(creator, nullptr) << kind->name;
    EXPECT_STREQ(creator->getPluginName(), kind->name);
  }
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
/// Has the name and the interface of the one in libnvinfer_plugin, or in TensorRT-LLM's library.
class OtherCreator final : public nv::IPluginCreator {
 public:
  explicit OtherCreator(const PluginKind& kind) : kind_(kind) {}

  [[nodiscard]] const char* getPluginName() const noexcept override { return kind_.name; }
  [[nodiscard]] const char* getPluginVersion() const noexcept override { return "1"; }
  [[nodiscard]] const char* getPluginNamespace() const noexcept override { return kind_.name_space; }
  void setPluginNamespace(const char* /*name*/) noexcept override {}
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }
  nv::IPluginV2* createPlugin(const char* /*name*/,
                              const nv::PluginFieldCollection* /*fields*/) noexcept override {
    return nullptr;
  }
  nv::IPluginV2* deserializePlugin(const char* /*name*/, const void* /*data*/,
                                   std::size_t /*size*/) noexcept override {
    return nullptr;
  }

 private:
  const PluginKind& kind_;
  nv::PluginFieldCollection fields_;
};
#pragma GCC diagnostic pop

TEST_F(TensorRtRuntime, LoadsThePluginsBesideThoseThatTheyReplace) {
  static std::deque<OtherCreator> creators;
  std::vector<std::pair<const PluginKind*, const nv::IPluginCreatorInterface*>> rivals;
  for (const PluginKind* kind : {&groupwise_matmul, &gemm_all_reduce, &fully_connected}) {
    nv::IPluginCreatorInterface& other = creators.emplace_back(*kind);
    if (registry().registerCreator(other, kind->name_space)) stand_ins.push_back(&other);
    rivals.emplace_back(kind, registry().getCreator(kind->name, "1", kind->name_space));
  }
  load_plugins();
  for (const auto& [kind, rival] : rivals) {
    EXPECT_EQ(registry().getCreator(kind->name, "1", kind->name_space), rival);
    EXPECT_NE(registry().getCreator(kind->name, "1", "garfish"), nullptr) << kind->name;
  }
  EXPECT_NE(registry().getCreator(garfish_linear.name, "1", ""), nullptr);
}

std::unique_ptr<nv::IHostMemory> build_engine(nv::IBuilder& builder, const Node& node,
                                              std::int64_t most_tokens) {
  constexpr nv::NetworkDefinitionCreationFlags strongly_typed =
      NV_TENSORRT_MAJOR < 11 ? 2 : 0;  // 11 always is.
  const std::unique_ptr<nv::INetworkDefinition> network(made(builder.createNetworkV2(strongly_typed)));
  const nv::DataType type = to_tensorrt(node.dtype);
  const auto x_shape = [&](std::int64_t tokens) { return dims_of(node.shapes_for(tokens)[0]); };
  std::vector<nv::ITensor*> inputs{made(network->addInput("x", type, x_shape(unknown_extent)))};
  std::vector<Buffer> constants;
  for (const Buffer& tensor : node.tensors) {
    const nv::Dims shape = dims_of(node.shapes[constants.size()]);
    constants.push_back(copy_to(Device::cpu(), tensor.data(), tensor.size(), tensor.device()));
    const auto count = static_cast<std::int64_t>(tensor.size() / size_of(node.dtype, 1));
    inputs.push_back(made(network->addConstant(shape, {type, constants.back().data(), count}))->getOutput(0));
  }
  const std::unique_ptr<nv::IPluginV3> plugin(
      made(make_plugin(*node.kind, node.fields.all(), nv::TensorRTPhase::kBUILD)));
  const auto input_count = static_cast<std::int32_t>(inputs.size());
  nv::ITensor& y = *made(network->addPluginV3(inputs.data(), input_count, nullptr, 0, *plugin))->getOutput(0);
  y.setName("y");
  network->markOutput(y);

  nv::IOptimizationProfile* profile = made(builder.createOptimizationProfile());
  profile->setDimensions("x", nv::OptProfileSelector::kMIN, x_shape(1));
  profile->setDimensions("x", nv::OptProfileSelector::kOPT, x_shape(1));
  profile->setDimensions("x", nv::OptProfileSelector::kMAX, x_shape(most_tokens));
  const std::unique_ptr<nv::IBuilderConfig> config(made(builder.createBuilderConfig()));
  config->addOptimizationProfile(profile);
  return std::unique_ptr<nv::IHostMemory>(made(builder.buildSerializedNetwork(*network, *config)));
}

using GpuTensorRtRuntime = TensorRtRuntime;

TEST_F(GpuTensorRtRuntime, BuildsLoadsAndRunsAnEngineOfEachPlugin) {
  using Factory = void*(void* logger, std::int32_t version);
  auto* make_builder = find<Factory>("createInferBuilder_INTERNAL");
  if (make_builder == nullptr) GTEST_SKIP() << "the lean runtime builds no engines";
  garfish::testing::need_gpu();
  if (IsSkipped() || HasFailure()) return;
  nv::ILogger& log = logger();
  const std::unique_ptr<nv::IBuilder> builder(
      static_cast<nv::IBuilder*>(made(make_builder(&log, NV_TENSORRT_VERSION))));
  const std::unique_ptr<nv::IRuntime> runtime(static_cast<nv::IRuntime*>(
      made(find<Factory>("createInferRuntime_INTERNAL")(&log, NV_TENSORRT_VERSION))));
  load_plugins();

  const OwnedStream stream = make_stream();
  const Registration registration(0, Device::cuda());
  std::vector<Node> nodes = node_of_each_kind(Device::cuda());
  nodes.push_back(AllReduceLayer(all_reduce_types.front(), Device::cuda(), {0}).node);
  for (const Node& node : nodes) {
    const std::unique_ptr<nv::IHostMemory> plan = build_engine(*builder, node, 70);
    const std::unique_ptr<nv::ICudaEngine> engine(
        made(runtime->deserializeCudaEngine(plan->data(), plan->size())));
    const std::unique_ptr<nv::IExecutionContext> context(made(engine->createExecutionContext()));
    Context without_tensorrt(node, build(node, {70}));
    for (const std::int64_t tokens : {70, 1}) {
      const Operands operands(node, tokens);
      const std::vector<float> expected = operands.result(without_tensorrt);
      poison(operands.y_memory());
      ASSERT_TRUE(context->setInputShape("x", dims_of(node.shapes_for(tokens)[0])) &&
                  context->setTensorAddress("x", operands.x_memory().data()) &&
                  context->setTensorAddress("y", operands.y_memory().data()) &&
                  context->enqueueV3(stream.get()))
          << logger().error;
      synchronize(node.device, stream.get());
      EXPECT_EQ(operands.y(), expected) << node.kind->name << ", " << tokens << " tokens";
    }
  }
}

}  // namespace
}  // namespace garfish::tensorrt::testing
