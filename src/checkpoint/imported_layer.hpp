#pragma once

#include <cstdint>

#include "checkpoint/layer_tensors.hpp"
#include "checkpoint/parts.hpp"
#include "garfish/weights.hpp"

namespace garfish::detail {

/// A layer whose tensors have been checked, and not yet read. Its members are those of `Weights`.
struct ImportedLayer {
  /// Refuses a scheme or a size that the library lacks. Integers may have one scale for `all_outputs`.
  ImportedLayer(const LayerTensors& tensors, const Scheme& stored, std::int64_t rows, std::int64_t columns);

  Scheme scheme;
  std::int64_t outputs;
  std::int64_t inputs;
  std::int64_t scale_rows = 1;  ///< Of the stored scales and zeros.
  std::int64_t groups = 1;
  PartReader codes;
  PartReader scales;
  PartReader zeros;
  PartReader pre_scale;
  PartReader bias;
  PartReader channel_scale;
  PartReader input_order;
  float input_scale = 1;

  /// Refuses the scheme, as it is now, if the library lacks it.
  void check_scheme(const LayerTensors& tensors) const;
  /// Puts each input in the group that `indices`, of I32 [K], gives it. That is act-order unless they ascend
  /// in runs of the group size.
  void assign_groups(const StoredTensor& indices);

  [[nodiscard]] Weights read() const;
};

}  // namespace garfish::detail
