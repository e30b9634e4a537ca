#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/experts.hpp"
#include "garfish/export.h"
#include "garfish/linear.hpp"

namespace garfish {

struct TuneOptions {
  /// Tunes every range of token counts that starts at or below this, which is at most 65536.
  std::int64_t max_tokens = 8192;
  /// Time to spend on candidates. Ranges that it does not reach are left to the cost model, or a later call.
  double budget_seconds = 5;
  /// Times again the ranges that the cache already has.
  bool retune = false;
  /// Called before each range is timed. If it throws, tuning stops, and the finished ranges are kept.
  std::function<void(std::int64_t tokens, std::size_t done, std::size_t total)> progress = {};
  /// Unless empty, tunes only the ranges that hold these numbers of tokens, whatever `max_tokens` says.
  std::vector<std::int64_t> tokens = {};
};

/// A tactic that was tried. Times here are those expected in a model; see docs/tuning.md.
struct Candidate {
  std::string tactic;
  double us = 0;  ///< For a call, unless it failed.
  std::size_t workspace_size = 0;
  std::string failure;  ///< Empty unless it could not run or gave a wrong result.
};

/// The result for one range of token counts. Times are for a call with `last_tokens` rows.
struct TunedRange {
  /// The winner is used from this many tokens on. In any part of the range below that, it lost to the cost
  /// model's choice.
  std::int64_t first_tokens = 0;
  std::int64_t last_tokens = 0;
  std::string tactic;
  double us = 0;
  std::optional<double> untuned_us;   ///< Of the cost model's choice, unless that failed.
  std::vector<Candidate> candidates;  ///< The fastest first. Empty if the result came from the cache.
};

struct TuningReport {
  std::vector<TunedRange> ranges;  ///< Ascending.
  bool complete = false;           ///< Whether the budget reached every range.
  bool saved = true;               ///< False if the cache's file could not be written.
};

/// Times the tactics of such a layer on random data, and adds the fastest to `layer_options.cache`. Layers
/// made afterwards with these options use them. It blocks, and needs the device to itself to time well.
GARFISH_API TuningReport tune(const LayerSpec& spec, Device device, const LinearOptions& layer_options = {},
                              const TuneOptions& options = {});

/// The same for experts, on routings in which all are equally likely.
GARFISH_API TuningReport tune(const ExpertsSpec& spec, Device device, const LinearOptions& layer_options = {},
                              const TuneOptions& options = {});

}  // namespace garfish
