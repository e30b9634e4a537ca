#include "shell.hpp"

#include <optional>
#include <utility>
#include <vector>

#include "gpu.hpp"
#include "logging.hpp"
#include "tensorrt_types.hpp"

namespace garfish::tensorrt {
namespace {

namespace nv = nvinfer1;

Shape shape_of(const nv::Dims& dims) {
  require(dims.nbDims >= 0 && dims.nbDims <= nv::Dims::MAX_DIMS, "a tensor has ", dims.nbDims, " dimensions");
  return {dims.d, static_cast<std::size_t>(dims.nbDims)};
}

std::vector<Shape> bounds_of(const nv::DynamicPluginTensorDesc* inputs, std::int32_t count,
                             nv::Dims nv::DynamicPluginTensorDesc::* bound) {
  std::vector<Shape> shapes;
  for (const auto& input : std::span(inputs, count)) shapes.push_back(shape_of(input.*bound));
  return shapes;
}

// NOLINTNEXTLINE(misc-multiple-inheritance): TensorRT asks one object for each of these interfaces.
class Shell final : public nv::IPluginV3,
                    public nv::IPluginV3OneCore,
                    public nv::IPluginV3OneBuild,
                    public nv::IPluginV3OneRuntime {
 public:
  Shell(const PluginKind& kind, std::string label, std::unique_ptr<Plugin> plugin)
      : kind_(kind), label_(std::move(label)), plugin_(std::move(plugin)), shapes_(plugin_->input_count()) {}

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    switch (type) {
      case nv::PluginCapabilityType::kCORE: return static_cast<nv::IPluginV3OneCore*>(this);
      case nv::PluginCapabilityType::kBUILD: return static_cast<nv::IPluginV3OneBuild*>(this);
      case nv::PluginCapabilityType::kRUNTIME: return static_cast<nv::IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }

  nv::IPluginV3* clone() noexcept override {
    return guarded(label_, nullptr, [&] { return make_shell(kind_, label_, plugin_->clone()); });
  }

  [[nodiscard]] const char* getPluginName() const noexcept override { return kind_.name; }
  [[nodiscard]] const char* getPluginVersion() const noexcept override { return plugin_version; }
  [[nodiscard]] const char* getPluginNamespace() const noexcept override { return kind_.name_space; }

  [[nodiscard]] std::int32_t getNbOutputs() const noexcept override {
    return static_cast<std::int32_t>(plugin_->output_count());
  }

  std::int32_t getOutputDataTypes(nv::DataType* outputs, std::int32_t output_count,
                                  const nv::DataType* inputs,
                                  std::int32_t input_count) const noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      for (std::int32_t index = 0; index < input_count; ++index) {
        // A weakly typed network may convert it. Any other fails later, without saying why.
        if (inputs[index] != type_at(index)) log(Severity::kWARNING, label_ + ": " + wrong_type(index));
      }
      for (std::int32_t index = 0; index < output_count; ++index)
        outputs[index] = type_at(input_count + index);
    });
  }

  std::int32_t getOutputShapes(const nv::DimsExprs* inputs, std::int32_t input_count,
                               const nv::DimsExprs* /*shape_inputs*/, std::int32_t /*shape_input_count*/,
                               nv::DimsExprs* outputs, std::int32_t output_count,
                               nv::IExprBuilder& builder) noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      std::vector<std::vector<std::int64_t>> known;
      for (const nv::DimsExprs& input : std::span(inputs, input_count)) {
        known.emplace_back();
        for (const nv::IDimensionExpr* extent : std::span(input.d, std::max(input.nbDims, 0)))
          known.back().push_back(extent->isConstant() ? extent->getConstantValue() : unknown_extent);
      }
      const std::vector<Shape> shapes(known.begin(), known.end());
      for (std::int32_t index = 0; index < output_count; ++index) {
        nv::DimsExprs& output = outputs[index];
        output.nbDims = 0;
        for (const Extent& extent : plugin_->output_shape(index, shapes)) {
          output.d[output.nbDims++] = extent.value == unknown_extent ? inputs[extent.input].d[extent.axis]
                                                                     : builder.constant(extent.value);
        }
      }
    });
  }

  bool supportsFormatCombination(std::int32_t position, const nv::DynamicPluginTensorDesc* tensors,
                                 std::int32_t input_count, std::int32_t output_count) noexcept override {
    return guarded(label_, false, [&] {
      check_counts(input_count, output_count);
      return position >= 0 && position < input_count + output_count &&
             tensors[position].desc.type == type_at(position) &&
             tensors[position].desc.format == nv::TensorFormat::kLINEAR;
    });
  }

  std::int32_t configurePlugin(const nv::DynamicPluginTensorDesc* inputs, std::int32_t input_count,
                               const nv::DynamicPluginTensorDesc* /*outputs*/,
                               std::int32_t output_count) noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      for (std::int32_t index = 0; index < input_count; ++index) {
        if (inputs[index].desc.type != type_at(index)) refuse(wrong_type(index));
      }
      plugin_->configure(bounds_of(inputs, input_count, &nv::DynamicPluginTensorDesc::min),
                         bounds_of(inputs, input_count, &nv::DynamicPluginTensorDesc::max));
    });
  }

  std::size_t getWorkspaceSize(const nv::DynamicPluginTensorDesc* inputs, std::int32_t input_count,
                               const nv::DynamicPluginTensorDesc* /*outputs*/,
                               std::int32_t /*output_count*/) const noexcept override {
    return guarded(label_, 0, [&] {
      return plugin_->workspace_size(bounds_of(inputs, input_count, &nv::DynamicPluginTensorDesc::max));
    });
  }

  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return guarded(label_, nullptr, [&] {
      SavedState state = plugin_->save();
      saved_fields_.assign(state.fields());
      saved_ = std::move(state);
      return &saved_fields_.collection();
    });
  }

  nv::IPluginV3* attachToContext(nv::IPluginResourceContext* /*context*/) noexcept override {
    return guarded(label_, nullptr, [&] { return make_shell(kind_, label_, plugin_->attach()); });
  }

  std::int32_t onShapeChange(const nv::PluginTensorDesc* inputs, std::int32_t input_count,
                             const nv::PluginTensorDesc* /*outputs*/,
                             std::int32_t output_count) noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      reshape(inputs);
    });
  }

  std::int32_t enqueue(const nv::PluginTensorDesc* input_descriptions,
                       const nv::PluginTensorDesc* /*output_descriptions*/, const void* const* inputs,
                       void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return status_of([&] {
      reshape(input_descriptions);
      plugin_->run({inputs, outputs, workspace, stream, capture_of(stream).has_value()});
    });
  }

 private:
  template <class Action>
  [[nodiscard]] std::int32_t status_of(const Action& action) const noexcept {
    return guarded(label_, -1, [&] {
      action();
      return 0;
    });
  }

  void check_counts(std::int32_t inputs, std::int32_t outputs) const {
    require(std::cmp_equal(inputs, plugin_->input_count()), "there are ", inputs,
            " inputs, but the fields ask for ", plugin_->input_count());
    require(outputs == getNbOutputs(), "there are ", outputs, " outputs, but must be ", getNbOutputs());
  }

  [[nodiscard]] nv::DataType type_at(std::int32_t position) const {
    return to_tensorrt(plugin_->dtype(position));
  }

  [[nodiscard]] std::string wrong_type(std::int32_t input) const {
    return "input " + std::to_string(input) + " is not " + std::string(name(plugin_->dtype(input))) +
           ", as the fields ask";
  }

  void reshape(const nv::PluginTensorDesc* inputs) {
    for (std::size_t index = 0; index < shapes_.size(); ++index)
      shapes_[index] = shape_of(inputs[index].dims);
    plugin_->reshape(shapes_);
  }

  const PluginKind& kind_;
  std::string label_;
  std::unique_ptr<Plugin> plugin_;
  std::vector<Shape> shapes_;  ///< Kept so that `enqueue` allocates nothing.
  std::optional<SavedState> saved_;
  FieldList saved_fields_;
};

}  // namespace

nv::IPluginV3* make_shell(const PluginKind& kind, std::string label, std::unique_ptr<Plugin> plugin) {
  return new Shell(kind, std::move(label), std::move(plugin));
}

}  // namespace garfish::tensorrt
