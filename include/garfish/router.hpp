#pragma once

#include <cstdint>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"

namespace garfish {

/// What makes an expert's score of a router's logits.
enum class Scoring : std::int32_t {
  softmax = 0,  ///< Over all experts.
  sigmoid = 1,
};

struct RouterOptions {
  Scoring scoring = Scoring::softmax;
  /// Divides a token's chosen scores by their sum. With `softmax` that equals a softmax after the choice, as
  /// in gpt-oss and Granite.
  bool renormalize = false;
  float scale = 1;  ///< Multiplies the weights last.
  /// [1,E] of f32, f16 or bf16, optional. It is added to the scores for the choice, but not for the weights.
  ConstMatrix choice_bias = {};
};

/// Gives each token the k experts with the highest scores, the highest first, and those scores as their
/// weights, in stream order. Of equal ones the lower id wins, and NaN beats every number.
///
/// `logits` is [M,E] of f32, f16 or bf16, with E up to `max_experts`. `ids` is [M,k] of int32 and `weights`
/// [M,k] of f32, with k up to E and `max_top_k`. All are on one device, and have any strides.
GARFISH_API void choose_experts(const ConstMatrix& logits, const Matrix& ids, const Matrix& weights,
                                const RouterOptions& options = {}, Stream stream = nullptr);

}  // namespace garfish
