#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "garfish/linear.hpp"
#include "garfish/raw_layout.hpp"
#include "plugin.hpp"

namespace garfish::tensorrt {

enum class Packing { at_load, at_first_call, on_each_call };

/// What the shapes of a layer's inputs say. x is the first of them.
struct LayerShape {
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  /// The axis of the channels in x and y. Axes before it count tokens, and any after it are 1.
  std::size_t channel_axis = 0;

  [[nodiscard]] std::int64_t tokens(Shape x) const { return volume(x.first(channel_axis)); }
};

/// A call whose layer has its weights.
struct Product {
  Linear layer;
  ConstMatrix x;
  Matrix y;
  std::span<std::byte> workspace;
  Call call;

  void forward(const ForwardOptions& options = {}) const {
    layer.forward(x, y, workspace, call.stream, options);
  }
};

/// How one plugin's fields and inputs describe a `Linear`. It is immutable, and all clones share it.
class LayerContract {
 public:
  struct Terms {
    /// The fields to save. They spell out any default that could differ where the engine is loaded.
    Fields fields;
    DType output_dtype = DType::f16;
    std::vector<DType> input_dtypes = {};
    std::size_t output_count = 1;
    Packing packing = Packing::at_load;
    std::optional<RawLayout> raw_layout = {};  ///< Of the codes that `weights` gives, if they have one.
  };

  using Runner = std::function<void(const Product&)>;

  virtual ~LayerContract() = default;

  [[nodiscard]] virtual Terms terms() const = 0;
  /// Checks all the shapes but the channels of x.
  [[nodiscard]] virtual LayerShape measure(Shapes shapes) const = 0;
  [[nodiscard]] virtual std::vector<Extent> output_shape(std::size_t /*output*/,
                                                         std::vector<Extent> y) const {
    return y;
  }
  [[nodiscard]] virtual LayerSpec spec(std::int64_t outputs, std::int64_t inputs) const = 0;

  /// Bytes that `weights` needs to reorder inputs.
  [[nodiscard]] virtual std::size_t scratch_size(const LayerSpec& /*spec*/) const { return 0; }
  /// Weights that come as inputs are ready in stream order. Those packed at load get an empty call.
  [[nodiscard]] virtual Weights weights(const LayerSpec& spec, const Call& call,
                                        std::span<std::byte> scratch) const = 0;

  /// What runs the products of one execution context. It may refer to this contract.
  [[nodiscard]] virtual Runner runner() const {
    return [](const Product& product) { product.forward(); };
  }
};

/// `built` is null unless the plugin is being loaded from an engine.
std::unique_ptr<Plugin> make_linear_plugin(std::shared_ptr<const LayerContract> contract, const Fields* built,
                                           const Host& host);

}  // namespace garfish::tensorrt
