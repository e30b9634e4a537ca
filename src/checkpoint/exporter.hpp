#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/safetensors_writer.hpp"
#include "checkpoint/stored_model.hpp"
#include "garfish/model.hpp"
#include "garfish/weights.hpp"

namespace garfish::detail {

/// A format in which a dense model is written, once a plan has given schemes to its layers. It refers to
/// both.
class Exporter {
 public:
  Exporter() = default;
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  virtual ~Exporter() = default;

  /// The text of the model's config.json, with a `quantization_config` added.
  [[nodiscard]] virtual std::string config_text() const = 0;
  /// The tensors that hold the quantized layers.
  [[nodiscard]] virtual std::vector<TensorHeader> new_tensors() const = 0;
  /// Those that are copied.
  [[nodiscard]] virtual std::vector<StoredTensor> kept_tensors() const = 0;
  /// Takes each quantized layer once, in any order, on the host and laid out as `quantize` leaves them.
  /// Returns the bytes that this one takes.
  virtual std::int64_t write(const LayerReport& layer, const Weights& weights, SafetensorsWriter& writer) = 0;
};

std::unique_ptr<Exporter> compressed_tensors_exporter(const StoredModel& model,
                                                      const std::vector<LayerReport>& layers);

/// The format of gpt-oss's own files. Null unless the plan quantizes all of such a model's stacked experts to
/// MXFP4, and nothing else.
std::unique_ptr<Exporter> mxfp4_exporter(const StoredModel& model, const std::vector<LayerReport>& layers);

}  // namespace garfish::detail
