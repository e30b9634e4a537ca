#pragma once

#include <cstdint>
#include <span>

#include "garfish/device.hpp"
#include "garfish/expert_weights.hpp"
#include "garfish/export.h"
#include "garfish/weights.hpp"

// No weight changes its value here. Results are on the device of the given weights. What cannot be a view of
// them is copied by way of the host, in stream order, and the call waits for that.

namespace garfish {

enum class Axis : std::int32_t {
  outputs = 0,  ///< N. The parts take the same x, and their outputs lie side by side.
  inputs = 1,   ///< K. Each part takes its columns of x, and their outputs add up.
};

/// The part of a layer with its outputs or inputs from `begin` to before `end`, which may fall anywhere. It
/// views `weights` and shares their owners. Along the inputs, only a part that begins at 0 has the bias.
///
/// A gated layer can only be cut along its outputs, which then count y's columns. The part is a gated copy.
GARFISH_API Weights slice(const Weights& weights, Axis axis, std::int64_t begin, std::int64_t end,
                          Stream stream = nullptr);

/// The `slice` from size * rank / ranks to size * (rank + 1) / ranks, where size is N or K.
GARFISH_API Weights shard(const Weights& weights, Axis axis, int rank, int ranks, Stream stream = nullptr);

/// How ranks divide a layer of experts. Either way they take the same x and routing, and their outputs add
/// up.
enum class ExpertAxis : std::int32_t {
  experts = 0,  ///< Each rank holds some experts whole.
  intermediate =
      1,  ///< Each holds its part of every expert's I. Only rank 0 has the down projections' biases.
};

/// One rank's share. Experts are cut as they are read, on the default stream.
GARFISH_API ExpertWeights shard(const ExpertWeights& weights, ExpertAxis axis, int rank, int ranks);

/// A copy of layers that take the same x, such as q, k and v, as one layer with their outputs side by side.
/// They must agree in their scheme, but for its `group_outputs`, and in their input order, pre-scale and
/// input scale, and none may be gated.
GARFISH_API Weights fuse(std::span<const Weights> layers, Stream stream = nullptr);

/// Whether `fuse` takes these layers.
GARFISH_API bool can_fuse(std::span<const Weights> layers, Stream stream = nullptr);

/// A copy of an MLP's gate and up projections as one gated layer. They have one shape, and `can_fuse`.
GARFISH_API Weights gated(const Weights& gate, const Weights& up, const Gate& formula = {},
                          Stream stream = nullptr);

}  // namespace garfish
