#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/experts.hpp"
#include "garfish/export.h"
#include "garfish/linear.hpp"
#include "garfish/matrix.hpp"
#include "garfish/weights.hpp"

namespace garfish {

/// How a layer's outputs compare with the float64 reference.
struct Verification {
  /// No output is unwritten or past the error bound, and together they are no noisier than rounding explains.
  bool passed = false;
  /// The largest error as a fraction of its output's bound; infinite if an output is wrongly not finite.
  double worst_error = 0;
  /// The norm of the errors, divided by the typical norm of the outputs for such inputs.
  double relative_error = 0;
  /// Outputs compared. Large problems are sampled, and the rest checked only for having been written.
  std::int64_t compared = 0;
  std::int64_t total = 0;
};

/// Runs `layer` on `tokens` rows of seeded random input, and compares it with `weights`, from any device.
GARFISH_API Verification verify(const Linear& layer, const Weights& weights, std::int64_t tokens);

/// The same for experts, with a seeded random routing. Each step of the call is compared with the reference
/// for the input that it had, and the result is the worst of those.
GARFISH_API Verification verify(const Experts& layer, const ExpertWeights& weights, std::int64_t tokens);

/// Microseconds for one call, with weights that are in no cache.
struct Timing {
  double plain_us = 0;              ///< Each call starts when the one before has finished.
  double chained_us = 0;            ///< With dependent launch; the same as plain where there is none.
  std::optional<double> cublas_us;  ///< cuBLASLt on dense weights of the activation type, where available.
  /// The longer of reading the weights and doing the arithmetic at the device's usual rates, where known.
  std::optional<double> floor_us;
  std::string tactic;  ///< The name of the one behind `chained_us`, or if that is not timed, `plain_us`.
  bool tuned = false;  ///< Whether the tuning cache had a result for this many rows, plain or chained.
};

struct BenchmarkOptions {
  /// What to time. The rest of the `Timing` is 0 or empty.
  bool plain = true;
  bool chained = true;
  bool cublas = true;
  /// Gives the layer an x that is rounded already, as its scheme says.
  bool rounded_input = false;
  /// Sends half of the routes to a tenth of the experts. Otherwise all are equally likely.
  bool skewed_routing = false;
};

/// Times a layer on `tokens` rows of random input. Throws if a timed output fails verification.
GARFISH_API Timing benchmark(const Weights& weights, DType activation_dtype, Device device,
                             std::int64_t tokens, const LinearOptions& layer_options = {},
                             const BenchmarkOptions& options = {});

/// The same for experts, from ids to y, for each number of rows. Every call has a random routing of its own.
/// cuBLASLt is not timed.
GARFISH_API std::vector<Timing> benchmark(const ExpertWeights& weights, DType activation_dtype, Device device,
                                          std::span<const std::int64_t> tokens,
                                          const LinearOptions& layer_options = {},
                                          const BenchmarkOptions& options = {});

/// Microseconds for one chained call on the slowest rank, while all ranks make it.
struct RanksTiming {
  double fused_us = 0;       ///< `Communicator::forward`.
  double separate_us = 0;    ///< `Linear::forward`, and then the fastest `Communicator::all_reduce`.
  double forward_us = 0;     ///< `Linear::forward` alone.
  double all_reduce_us = 0;  ///< `Communicator::all_reduce` alone.
  std::string tactic;        ///< Of rank 0's shard.
};

struct RanksBenchmark {
  std::string placement;                  ///< What the ranks ran on, in words.
  std::string transport = {};             ///< `Communicator::description`.
  std::vector<RanksTiming> timings = {};  ///< For each number of rows.
};

/// Times a layer whose inputs are divided among threads. They have a GPU each, from `device` on, or if there
/// are too few, a partition each of `device`. `tune_shards` tunes them first, into the options' cache. Throws
/// if a timed output fails verification.
GARFISH_API RanksBenchmark benchmark_ranks(const Weights& weights, DType activation_dtype, Device device,
                                           int ranks, std::span<const std::int64_t> tokens,
                                           const LinearOptions& layer_options = {}, bool tune_shards = false);

/// Seeded Gaussian weights for such a layer, quantized if its scheme is. Waits for them.
GARFISH_API Weights sample_weights(const LayerSpec& spec, Device device);

/// The same for experts, which all differ. Each is made when it is read.
GARFISH_API ExpertWeights sample_weights(const ExpertsSpec& spec, Device device);

/// Fills a matrix of f32, f16 or bf16 with nearly Gaussian values of mean 0, in stream order. A seed gives
/// the same values on every device.
GARFISH_API void fill_random(const Matrix& matrix, float deviation, std::uint64_t seed,
                             Stream stream = nullptr);

}  // namespace garfish
