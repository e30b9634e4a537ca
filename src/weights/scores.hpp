#pragma once

#include <cmath>
#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "garfish/router.hpp"

// A router's arithmetic, for host and device.

namespace garfish::detail {

/// A token's scores, once its largest logit and the sum of its `softmax_term`s are known. Sigmoids need
/// neither.
struct Scores {
  Scoring scoring;
  float largest = 0;
  float total = 1;

  [[nodiscard]] GARFISH_HOST_DEVICE float softmax_term(float logit) const { return expf(logit - largest); }

  [[nodiscard]] GARFISH_HOST_DEVICE float operator()(float logit) const {
    return scoring == Scoring::softmax ? softmax_term(logit) / total : 1 / (1 + expf(-logit));
  }

  /// A key that is above 0, and larger for a better expert. With no bias it comes from the logit, since
  /// different logits can round to the same score.
  [[nodiscard]] GARFISH_HOST_DEVICE std::uint32_t sort_key(float logit, const ConstMatrix& bias,
                                                           int expert) const {
    // Adding 0 turns -0 into +0.
    const float merit = bias.data != nullptr ? (*this)(logit) + load_float(bias, 0, expert) : logit + 0.0F;
    if (std::isnan(merit)) return 0xFFFFFFFF;
    const std::uint32_t bits = bits_of(merit);
    return bits >> 31 == 0 ? bits | 0x80000000 : ~bits;
  }
};

/// `chosen_total` is the sum of the token's chosen scores. Sigmoids can all be 0.
GARFISH_HOST_DEVICE float route_weight(const RouterOptions& options, float score, float chosen_total) {
  return (options.renormalize && chosen_total != 0 ? score / chosen_total : score) * options.scale;
}

}  // namespace garfish::detail
