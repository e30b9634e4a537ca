#pragma once

#include <utility>

#include "layer_contract.hpp"

namespace garfish::tensorrt {

/// Checks the form of x, and gives the axis of its channels.
using FindChannels = std::size_t (*)(Shape x);

/// A layer whose weights come as fields, so that x is its only input.
class FieldLayer final : public LayerContract {
 public:
  /// `weights` view `fields`.
  FieldLayer(Fields fields, Weights weights, DType dtype, FindChannels find_channels)
      : fields_(std::move(fields)),
        weights_(std::move(weights)),
        spec_(LayerSpec::of(weights_, dtype)),
        find_channels_(find_channels) {}

  [[nodiscard]] Terms terms() const override {
    return {
        .fields = fields_, .output_dtype = spec_.activation_dtype, .input_dtypes = {spec_.activation_dtype}};
  }

  [[nodiscard]] LayerShape measure(Shapes shapes) const override {
    return {spec_.outputs, spec_.inputs, find_channels_(shapes[0])};
  }

  [[nodiscard]] LayerSpec spec(std::int64_t /*outputs*/, std::int64_t /*inputs*/) const override {
    return spec_;
  }

  [[nodiscard]] Weights weights(const LayerSpec& /*spec*/, const Call& /*call*/,
                                std::span<std::byte> /*scratch*/) const override {
    return weights_;
  }

 private:
  Fields fields_;
  Weights weights_;
  LayerSpec spec_;
  FindChannels find_channels_;
};

}  // namespace garfish::tensorrt
