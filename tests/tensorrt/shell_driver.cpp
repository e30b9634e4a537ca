#include "tensorrt/shell_driver.hpp"

#include <dlfcn.h>

#include <deque>
#include <optional>

#include "garfish/tensorrt.h"
#include "tensorrt/driver.hpp"
#include "tensorrt_types.hpp"

namespace garfish::tensorrt::testing {
namespace {

namespace nv = nvinfer1;

void check_logged(bool succeeded) {
  if (!succeeded) throw Error(ErrorCode::invalid_argument, std::exchange(logger().error, {}));
}

template <class Function>
Function* find_export(const char* name) {
  void* library = dlopen(plugin_library, RTLD_NOW);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) refuse(dlerror());
  return reinterpret_cast<Function*>(function);
}

class Expression final : public nv::IDimensionExpr, public nv::apiv::VDimensionExpr {
 public:
  explicit Expression(Extent meaning) : extent(meaning) { mImpl = this; }

  [[nodiscard]] bool isConstant() const override { return extent.value != unknown_extent; }
  [[nodiscard]] std::int64_t getConstantValue() const override { return extent.value; }
  [[nodiscard]] bool isSizeTensor() const override { return false; }

  Extent extent;
};

class ExpressionBuilder final : public nv::IExprBuilder, nv::apiv::VExprBuilder {
 public:
  ExpressionBuilder() { mImpl = this; }

  const nv::IDimensionExpr* add(Extent extent) { return &expressions_.emplace_back(extent); }

 private:
  const nv::IDimensionExpr* constant(std::int64_t value) override { return add({value}); }
  const nv::IDimensionExpr* operation(nv::DimensionOperation /*operation*/,
                                      const nv::IDimensionExpr& /*first*/,
                                      const nv::IDimensionExpr& /*second*/) override {
    refuse("no plugin computes an extent");
  }
  const nv::IDimensionExpr* declareSizeTensor(std::int32_t /*output*/, const nv::IDimensionExpr& /*usual*/,
                                              const nv::IDimensionExpr& /*most*/) override {
    refuse("no plugin has a size tensor");
  }

  std::deque<Expression> expressions_;
};

/// Undoes the shell: a `Plugin` over an IPluginV3, whose logged errors it throws.
class Loaded final : public Plugin {
 public:
  explicit Loaded(nv::IPluginV3* plugin) : plugin_(plugin) {
    check_logged(plugin != nullptr);
    negotiate();
  }

  [[nodiscard]] std::unique_ptr<Plugin> clone() const override {
    return std::make_unique<Loaded>(plugin_->clone());
  }

  [[nodiscard]] std::size_t input_count() const override { return input_count_; }
  [[nodiscard]] std::size_t output_count() const override { return outputs(); }

  [[nodiscard]] DType dtype(std::size_t position) const override {
    std::vector<nv::DataType> types(dtypes_.size());
    std::ranges::transform(std::span(dtypes_).first(input_count_), types.begin(), to_tensorrt);
    check_logged(builder().getOutputDataTypes(&types[input_count_], outputs(), types.data(), input_count_) ==
                 0);
    require(types.at(position) == to_tensorrt(dtypes_.at(position)),
            "the plugin supports another type than it gives");
    return dtypes_.at(position);
  }

  [[nodiscard]] std::vector<Extent> output_shape(std::size_t output, Shapes shapes) const override {
    ExpressionBuilder expressions;
    std::vector<nv::DimsExprs> inputs(shapes.size());
    for (std::size_t input = 0; input < shapes.size(); ++input) {
      inputs[input].nbDims = static_cast<std::int32_t>(shapes[input].size());
      for (std::size_t axis = 0; axis < shapes[input].size(); ++axis)
        inputs[input].d[axis] = expressions.add({shapes[input][axis], input, axis});
    }
    std::vector<nv::DimsExprs> results(output_count());
    check_logged(builder().getOutputShapes(inputs.data(), count(shapes), nullptr, 0, results.data(),
                                           outputs(), expressions) == 0);
    std::vector<Extent> extents;
    for (const nv::IDimensionExpr* each : std::span(results.at(output).d, results.at(output).nbDims))
      extents.push_back(static_cast<const Expression*>(each)->extent);
    return extents;
  }

  void configure(Shapes least, Shapes most) override {
    const auto tensors = describe(least, most);
    check_logged(builder().configurePlugin(tensors.data(), count(most), &tensors[most.size()], outputs()) ==
                 0);
  }

  std::size_t workspace_size(Shapes most) override {
    const auto tensors = describe(most, most);
    return builder().getWorkspaceSize(tensors.data(), count(most), &tensors[most.size()], outputs());
  }

  [[nodiscard]] SavedState save() const override {
    const nv::PluginFieldCollection* fields = runtime().getFieldsToSerialize();
    check_logged(fields != nullptr);
    return SavedState::read(from_tensorrt(fields));
  }

  [[nodiscard]] std::unique_ptr<Plugin> attach() const override {
    return std::make_unique<Loaded>(runtime().attachToContext(nullptr));
  }

  void reshape(Shapes shapes) override {
    tensors_.clear();
    for (const auto& tensor : describe(shapes, shapes)) tensors_.push_back(tensor.desc);
    check_logged(
        runtime().setTactic(0) == 0 &&
        runtime().onShapeChange(tensors_.data(), count(shapes), &tensors_[shapes.size()], outputs()) == 0);
  }

  void run(const Call& call) override {
    check_logged(runtime().enqueue(tensors_.data(), &tensors_[input_count_], call.inputs, call.outputs,
                                   call.workspace, call.stream) == 0);
  }

 private:
  static std::int32_t count(Shapes shapes) { return static_cast<std::int32_t>(shapes.size()); }

  [[nodiscard]] std::int32_t outputs() const { return builder().getNbOutputs(); }

  [[nodiscard]] nv::IPluginV3OneBuild& builder() const {
    return *static_cast<nv::IPluginV3OneBuild*>(
        plugin_->getCapabilityInterface(nv::PluginCapabilityType::kBUILD));
  }

  [[nodiscard]] nv::IPluginV3OneRuntime& runtime() const {
    return *static_cast<nv::IPluginV3OneRuntime*>(
        plugin_->getCapabilityInterface(nv::PluginCapabilityType::kRUNTIME));
  }

  /// The inputs, and then the outputs, of which only the type is filled in.
  [[nodiscard]] std::vector<nv::DynamicPluginTensorDesc> describe(Shapes least, Shapes most) const {
    std::vector<nv::DynamicPluginTensorDesc> tensors(most.size() + output_count());
    for (std::size_t index = 0; index < std::min(tensors.size(), dtypes_.size()); ++index) {
      tensors[index].desc.type = to_tensorrt(dtypes_[index]);
      tensors[index].desc.format = nv::TensorFormat::kLINEAR;
    }
    for (std::size_t index = 0; index < most.size(); ++index) {
      auto& tensor = tensors[index];
      tensor.min = dims_of(least[index]);
      tensor.desc.dims = tensor.opt = tensor.max = dims_of(most[index]);
      for (std::size_t axis = 0; axis < most[index].size(); ++axis) {
        if (tensor.min.d[axis] != tensor.max.d[axis]) tensor.desc.dims.d[axis] = unknown_extent;
      }
    }
    return tensors;
  }

  /// Appends the type that the plugin supports at the next position, if it has so many inputs.
  bool find_next_type() {
    const std::vector<Shape> shapes(input_count_);
    const auto position = static_cast<std::int32_t>(dtypes_.size());
    constexpr std::array choices{DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e2m1};
    return std::ranges::any_of(choices, [&](DType dtype) {
      dtypes_.push_back(dtype);
      if (builder().supportsFormatCombination(position, describe(shapes, shapes).data(), input_count_,
                                              outputs()))
        return true;
      dtypes_.pop_back();
      return false;
    });
  }

  void negotiate() {
    constexpr std::int32_t most_inputs = 6;
    while (!find_next_type()) require(++input_count_ <= most_inputs, "the plugin supports no first input");
    while (std::ssize(dtypes_) < input_count_ + outputs())
      require(find_next_type(), "the plugin supports no combination of formats");
  }

  std::unique_ptr<nv::IPluginV3> plugin_;
  std::int32_t input_count_ = 1;
  std::vector<DType> dtypes_;
  std::vector<nv::PluginTensorDesc> tensors_;
};

}  // namespace

void Logger::log(Severity severity, const char* message) noexcept {
  if (severity <= Severity::kERROR) error = message;
  if (severity == Severity::kWARNING) warnings.emplace_back(message);
}

Logger& logger() {
  static Logger instance;
  return instance;
}

std::span<nv::IPluginCreatorInterface* const> load_creators() {
  const auto set_finder = find_export<void(nv::ILoggerFinder*)>("setLoggerFinder");
  const auto get_creators = find_export<nv::IPluginCreatorInterface* const*(std::int32_t&)>("getCreators");
  set_finder(&logger());
  std::int32_t count = 0;
  nv::IPluginCreatorInterface* const* creators = get_creators(count);
  return {creators, static_cast<std::size_t>(count)};
}

nv::Dims dims_of(Shape shape) {
  nv::Dims dims{static_cast<std::int32_t>(shape.size()), {}};
  std::ranges::copy(shape, dims.d);
  return dims;
}

nv::IPluginV3* make_plugin(const PluginKind& kind, std::span<const Field> fields, nv::TensorRTPhase phase) {
  std::deque<std::string> names;  // TensorRT's end in a null.
  std::vector<Field> terminated(fields.begin(), fields.end());
  for (Field& field : terminated) field.name = names.emplace_back(field.name);
  FieldList list;
  list.assign(terminated);
  for (nv::IPluginCreatorInterface* each : load_creators()) {
    auto* creator = static_cast<nv::IPluginCreatorV3One*>(each);
    if (std::string_view(creator->getPluginName()) == kind.name)
      return creator->createPlugin("layer", &list.collection(), phase);
  }
  refuse("the library has no ", kind.name);
}

void check(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

Graph capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  try {
    enqueue();
  } catch (const Error&) {
    cudaStreamEndCapture(stream, &graph);  // Or every later test would fail too.
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph, 0));
  check(cudaGraphDestroy(graph));
  return {executable, cudaGraphExecDestroy};
}

bool can_drive(Device device) {
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  return device.is_cuda() == (driver != 0);
}

bool can_declare(DType dtype) {
  return type_code(dtype) < nv::EnumMax<nv::DataType>();
}

std::unique_ptr<Plugin> create(const PluginKind& kind, const Fields& fields, Device /*device*/) {
  return std::make_unique<Loaded>(make_plugin(kind, fields.all(), nv::TensorRTPhase::kBUILD));
}

std::unique_ptr<Plugin> restore(const PluginKind& kind, std::span<const Field> saved, Device /*device*/) {
  return std::make_unique<Loaded>(make_plugin(kind, saved, nv::TensorRTPhase::kRUNTIME));
}

void set_communicator(std::span<const std::int32_t> group, const Communicator* communicator,
                      Device /*device*/) {
  load_creators();  // For the logger.
  std::optional<garfish_communicator> handle;
  if (communicator != nullptr) handle = {*communicator};
  check_logged(garfish_tensorrt_set_communicator(group.data(), static_cast<std::int32_t>(group.size()),
                                                 handle ? &*handle : nullptr) == GARFISH_OK);
}

}  // namespace garfish::tensorrt::testing
