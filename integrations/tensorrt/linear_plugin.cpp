// The life cycle of a plugin that is one `Linear`.

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "common_fields.hpp"
#include "engine_layer.hpp"
#include "layer_contract.hpp"

namespace garfish::tensorrt {
namespace {

constexpr std::size_t alignment = 256;

constexpr std::size_t aligned(std::size_t size) {
  return (size + alignment - 1) / alignment * alignment;
}

/// The one packed copy that clones share.
struct KeptWeights {
  std::mutex mutex;
  Buffer buffer;
  std::atomic<bool> is_packed = false;
};

class LinearPlugin final : public Plugin {
 public:
  LinearPlugin(std::shared_ptr<const LayerContract> contract, const Host& host)
      : contract_(std::move(contract)),
        terms_(contract_->terms()),
        host_(host),
        // The builder may time a layer on made-up inputs, which must not be kept.
        packing_(terms_.packing == Packing::at_first_call ? Packing::on_each_call : terms_.packing),
        tuning_seconds_(read_tuning_seconds(terms_.fields)) {}

  void load(const Fields& built) {
    packing_ = terms_.packing;
    const LayerSpec spec = contract_->spec(built.integer("outputs"), built.integer("inputs"));
    layer_->load(spec, scratch_size(spec), built);
    prepare();
  }

  [[nodiscard]] std::unique_ptr<Plugin> clone() const override { return copy(); }

  [[nodiscard]] std::size_t input_count() const override { return terms_.input_dtypes.size(); }
  [[nodiscard]] std::size_t output_count() const override { return terms_.output_count; }

  [[nodiscard]] DType dtype(std::size_t position) const override {
    return position < input_count() ? terms_.input_dtypes[position] : terms_.output_dtype;
  }

  [[nodiscard]] std::vector<Extent> output_shape(std::size_t output, Shapes shapes) const override {
    const LayerShape layer = measure(shapes);
    std::vector<Extent> extents;
    for (const std::int64_t value : shapes[0]) {
      extents.push_back(value == unknown_extent ? Extent{.axis = extents.size()} : Extent{value});
    }
    extents[layer.channel_axis] = {layer.outputs};
    return contract_->output_shape(output, std::move(extents));
  }

  void configure(Shapes least, Shapes most) override {
    const LayerShape shape = measure(most);
    const LayerShape smallest = measure(least);
    require(smallest.outputs == shape.outputs && smallest.inputs == shape.inputs,
            "the weights must have the same shape throughout a profile");
    define(shape);
    layer_->tune(shape.tokens(least[0]), shape.tokens(most[0]), tuning_seconds_);
    layer_->reserve(shape.tokens(most[0]));
  }

  std::size_t workspace_size(Shapes most) override {
    const LayerShape shape = measure(most);
    define(shape);
    return layer_->workspace_size(shape.tokens(most[0]));
  }

  [[nodiscard]] SavedState save() const override { return {terms_.fields, layer_->save()}; }

  [[nodiscard]] std::unique_ptr<Plugin> attach() const override {
    std::unique_ptr<LinearPlugin> attached = copy();
    if (layer_->is_defined()) attached->take_resources();
    return attached;
  }

  void reshape(Shapes shapes) override {
    const std::optional<std::int64_t> previous = std::exchange(context_.tokens, std::nullopt);
    const LayerShape shape = measure(shapes);
    const std::int64_t tokens = shape.tokens(shapes[0]);
    if (!context_.runner) take_resources();
    if (!context_.grant || tokens != previous) context_.grant = layer_->grant(tokens);
    const LayerSpec& spec = context_.grant->layer.spec();
    require(shape.outputs == spec.outputs && shape.inputs == spec.inputs, "the weights are ", shape.outputs,
            " by ", shape.inputs, ", but the engine was built for ", spec.outputs, " by ", spec.inputs);
    context_.tokens = tokens;
  }

  void run(const Call& call) override {
    if (!context_.tokens || !context_.grant) refuse("the plugin has no valid shapes to run with");
    const std::int64_t tokens = *context_.tokens;
    const EngineLayer::Grant& grant = *context_.grant;
    const LayerSpec& spec = grant.layer.spec();
    Product product{.layer = grant.layer,
                    .x = {call.inputs[0], terms_.input_dtypes[0], {tokens, spec.inputs}, host_.device},
                    .y = {call.outputs[0], terms_.output_dtype, {tokens, spec.outputs}, host_.device},
                    .workspace = {},
                    .call = call};
    if (tokens > 0) {
      for (std::size_t index = 0; index < input_count(); ++index)
        require(call.inputs[index] != nullptr, "input ", index, " is null");
      const std::span workspace = workspace_of(call, grant.workspace_size);
      product.layer = with_weights(grant.layer, call, workspace.first(grant.scratch_size));
      product.workspace = workspace.subspan(grant.scratch_size);
    }
    // An empty call reads nothing, but other ranks must learn of it.
    context_.runner(product);
  }

 private:
  /// What belongs to one execution context, and is not cloned.
  struct Context {
    LayerContract::Runner runner;
    Buffer workspace;  ///< Empty unless the engine's is too small.
    std::optional<EngineLayer::Grant> grant;
    std::optional<std::int64_t> tokens;
  };

  [[nodiscard]] std::unique_ptr<LinearPlugin> copy() const {
    auto result = std::make_unique<LinearPlugin>(*this);
    result->context_ = {};
    return result;
  }

  [[nodiscard]] LayerShape measure(Shapes shapes) const {
    require(shapes.size() == input_count(), "there are ", shapes.size(), " inputs, but the fields ask for ",
            input_count());
    const LayerShape shape = contract_->measure(shapes);
    const std::int64_t channels = shapes[0][shape.channel_axis];
    require(channels == shape.inputs || channels == unknown_extent, "x is ", shapes[0],
            ", but the weights take ", shape.inputs, " inputs");
    return shape;
  }

  /// Room for a packed copy of weights that come as inputs, and after it the contract's own.
  [[nodiscard]] std::size_t scratch_size(const LayerSpec& spec) const {
    return packing_ == Packing::at_load
               ? 0
               : aligned(spec.packed_size()) + aligned(contract_->scratch_size(spec));
  }

  void define(const LayerShape& shape) {
    const LayerSpec spec = contract_->spec(shape.outputs, shape.inputs);
    if (layer_->define(spec, scratch_size(spec))) return;
    // Clones of one plugin serve layers of different shapes, so this one leaves the others.
    layer_ = std::make_shared<EngineLayer>(host_);
    kept_ = std::make_shared<KeptWeights>();
    context_ = {};
    layer_->define(spec, scratch_size(spec));
  }

  /// Does what all clones need before they run, once.
  void prepare() {
    if (terms_.packing == Packing::on_each_call) {
      static std::atomic_flag has_hinted;
      if (!has_hinted.test_and_set())
        host_.warn(
            "weights that come as inputs are packed on each call; if they never change, set the field "
            "constant_weights to 1");
    }
    if (packing_ == Packing::on_each_call) return;
    const std::scoped_lock lock(kept_->mutex);
    if (kept_->buffer.size() == 0) kept_->buffer = Buffer(layer_->spec().packed_size(), host_.device);
    if (packing_ == Packing::at_load) pack_once(layer_->spec(), {}, {});
  }

  void take_resources() {
    prepare();
    context_.workspace = Buffer(layer_->own_workspace_size(), host_.device);
    context_.runner = contract_->runner();
  }

  [[nodiscard]] std::span<std::byte> workspace_of(const Call& call, std::size_t size) const {
    if (context_.workspace.size() > 0 || size == 0) return context_.workspace.bytes();
    require(call.workspace != nullptr, "the workspace is null");
    return {static_cast<std::byte*>(call.workspace), size};
  }

  void pack_into(std::span<std::byte> packed, const LayerSpec& spec, const Call& call,
                 std::span<std::byte> scratch) const {
    const Weights weights = contract_->weights(spec, call, scratch);
    if (terms_.raw_layout) {
      pack_raw(weights, *terms_.raw_layout, spec.activation_dtype, packed, call.stream);
    } else {
      pack(weights, spec.activation_dtype, packed, host_.device, call.stream);
    }
  }

  /// The caller holds the mutex. This waits for the packing, so that the layer is then settled for every
  /// stream.
  void pack_once(const LayerSpec& spec, const Call& call, std::span<std::byte> scratch) {
    if (kept_->is_packed) return;
    pack_into(kept_->buffer.bytes(), spec, call, scratch);
    synchronize(host_.device, call.stream);
    kept_->is_packed = true;
  }

  Linear with_weights(const Linear& layer, const Call& call, std::span<std::byte> scratch) {
    if (!kept_->is_packed) {
      const std::span packed = scratch.first(aligned(layer.spec().packed_size()));
      const std::span rest = scratch.subspan(packed.size());
      // A graph may never be launched, so what it packs cannot be kept.
      if (packing_ == Packing::on_each_call || call.is_captured) {
        pack_into(packed, layer.spec(), call, rest);
        return layer.with_buffer(packed);
      }
      const std::scoped_lock lock(kept_->mutex);
      pack_once(layer.spec(), call, rest);
    }
    return layer.with_buffer(kept_->buffer.bytes()).settled();
  }

  std::shared_ptr<const LayerContract> contract_;
  LayerContract::Terms terms_;
  Host host_;
  Packing packing_;
  double tuning_seconds_;
  std::shared_ptr<EngineLayer> layer_ = std::make_shared<EngineLayer>(host_);
  std::shared_ptr<KeptWeights> kept_ = std::make_shared<KeptWeights>();
  Context context_;
};

}  // namespace

std::unique_ptr<Plugin> make_linear_plugin(std::shared_ptr<const LayerContract> contract, const Fields* built,
                                           const Host& host) {
  auto plugin = std::make_unique<LinearPlugin>(std::move(contract), host);
  if (built != nullptr) plugin->load(*built);
  return plugin;
}

}  // namespace garfish::tensorrt
