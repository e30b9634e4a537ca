#pragma once

#include <cstdint>

#include "garfish/experts.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// An expert's two layers.
enum class Projection { up, down };

/// A packed buffer of experts is, for each in turn, the packed buffer of its up projection and then that of
/// its down projection.
struct ExpertsLayout {
  ExpertsSpec spec;
  PackedLayout up;
  PackedLayout down;
  std::int64_t expert_stride;

  /// Throws if the spec is invalid.
  explicit ExpertsLayout(const ExpertsSpec& experts);

  [[nodiscard]] std::int64_t size() const { return expert_stride * spec.mixture.experts; }
  [[nodiscard]] const PackedLayout& of(Projection projection) const {
    return projection == Projection::up ? up : down;
  }
  [[nodiscard]] std::int64_t offset(std::int64_t expert, Projection projection) const {
    return expert * expert_stride + (projection == Projection::up ? 0 : up.size);
  }
};

}  // namespace garfish::detail
