#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/safetensors_writer.hpp"
#include "checkpoint/stored_model.hpp"
#include "garfish/model.hpp"
#include "garfish/weights.hpp"

namespace garfish::detail::compressed_tensors {

/// Throws unless the format can hold layers of this scheme.
void check_exportable(const Scheme& scheme);

/// A layer's tensors, apart from its bias.
struct ExportedLayer {
  std::string name;
  Scheme scheme;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  DType dense_dtype = DType::f32;

  [[nodiscard]] std::vector<TensorHeader> tensors() const;
  /// `weights` are on the host, and laid out as `quantize` leaves them.
  void write(const Weights& weights, SafetensorsWriter& writer) const;
};

/// The text of a model's config.json, with a `quantization_config` added for these layers.
std::string config_text(const StoredModel& model, const std::vector<LayerReport>& layers);

}  // namespace garfish::detail::compressed_tensors
