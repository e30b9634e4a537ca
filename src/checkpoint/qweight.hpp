#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checkpoint/producers.hpp"

// The layers that GPTQ, AWQ and AutoRound share: codes in `qweight`, zero points in `qzeros` [G, N·b/32], and
// `scales` [G,N]. Fields fill 32-bit words from the low end.

namespace garfish::detail::qweight {

enum class Packing {
  gptq_v1,  ///< As `gptq_v2`, but 1 was subtracted from each zero point.
  gptq_v2,  ///< `qweight` is [K·b/32, N], and a word holds consecutive inputs.
  awq,      ///< `qweight` is [K, N/8]. In it and in `qzeros`, a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
};

/// What a config says of a layer.
struct LayerSettings {
  Scheme scheme;
  bool said_symmetric = false;

  /// These settings, changed by whichever of `bits`, `group_size` and `sym` the object has, in any spelling.
  [[nodiscard]] LayerSettings with(const Json& overrides) const;
  /// From an object that must give the width and the group size.
  static LayerSettings read(const Json& settings);
};

struct Format {
  Packing packing;
  /// Whether the producer subtracted from whole words. Others lost the fields above a zero point of 0.
  bool subtracts_from_words = false;
  /// The settings that a layer may have, of which its shapes pick one. None if the config leaves it dense.
  std::function<std::vector<LayerSettings>(const std::string& layer)> settings_of;
};

ImportedLayers import_layers(const Format& format, const TensorMap& tensors);

}  // namespace garfish::detail::qweight
