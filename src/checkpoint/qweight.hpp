#pragma once

#include <optional>
#include <vector>

#include "checkpoint/imported_layer.hpp"
#include "files/json.hpp"

// The layers that GPTQ, AWQ and AutoRound share: codes in `qweight`, zero points in `qzeros` [G, N·b/32], and
// `scales` [G,N]. Fields fill 32-bit words from the low end.

namespace garfish::detail::qweight {

enum class Packing {
  gptq_v1,  ///< As `gptq_v2`, but 1 was subtracted from each zero point.
  gptq_v2,  ///< `qweight` is [K·b/32, N], and a word holds consecutive inputs.
  awq,      ///< `qweight` is [K, N/8]. In it and in `qzeros`, a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
};

/// How a producer of `gptq_v1` stored a zero point of 0, which has no 1 to subtract. Its field is all ones.
enum class Lowering {
  unknown,
  borrows,                ///< From the next field, as GPTQModel does since 0.9.0. Nothing is lost.
  overwrites,             ///< All higher fields of the word with ones, as AutoGPTQ does. Those are lost.
  borrows_or_overwrites,  ///< Versions of AutoRound differ.
};

struct Format {
  Packing packing;
  Lowering lowering = Lowering::unknown;
};

/// What a config says of a layer.
struct LayerSettings {
  Scheme scheme;
  std::optional<bool> symmetric;
  bool needs_group_indices = false;

  /// From a config's settings, and those that it has for this layer alone, if any.
  static LayerSettings read(const Json& usual, const Json& own = {});
};

/// What the shapes of a layer may pick from. That is `named` if one of those fits. If not, the config may
/// know the layer by another name, and all its `entries` for single layers are tried. An absent entry stands
/// for the `usual` settings.
std::vector<LayerSettings> candidates_for(LayerTensors& tensors, Packing packing, const Json& usual,
                                          const std::vector<Json>& named, const std::vector<Json>& entries);

/// The layer's shapes pick one of `candidates`, of which there is at least one.
ImportedLayer import_layer(LayerTensors& tensors, const Format& format,
                           const std::vector<LayerSettings>& candidates);

}  // namespace garfish::detail::qweight
