#pragma once

#include <cstdint>
#include <string_view>

#include "checkpoint/layer_tensors.hpp"
#include "checkpoint/parts.hpp"
#include "garfish/weights.hpp"

namespace garfish::detail {

/// Ends the refusal of a way to round activations.
inline constexpr std::string_view weight_only_remedy =
    "; to keep activations in 16 bits, open it weight-only (--weight-only)";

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
  PartReader zeros;  ///< Without it, any zero points that the scheme has are the middle code.
  PartReader pre_scale;
  PartReader bias;
  PartReader channel_scale;
  const StoredTensor* group_indices = nullptr;  ///< Null if the inputs form groups in their own order.
  std::int64_t order_length = 0;                ///< Of `Weights::input_order`, which can be padded.
  float input_scale = 1;

  /// Refuses the scheme, as it is now, if the library lacks it.
  void check_scheme(const LayerTensors& tensors) const;
  /// Puts each input in the group that `indices`, of I32 [K], gives it. That is act-order unless they ascend
  /// in runs of the group size.
  void assign_groups(const StoredTensor& indices);

  [[nodiscard]] Weights read() const;
};

}  // namespace garfish::detail
