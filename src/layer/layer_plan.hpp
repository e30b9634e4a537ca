#pragma once

#include <cstdint>
#include <string>

#include "garfish/linear.hpp"
#include "layer/pipeline.hpp"
#include "layer/tuned_table.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// The tactics that the options allow, with the cost model's choices. It also prepares their row passes.
TacticTable untuned_table(const PackedLayout& layout, Device device, const LinearOptions& options);

/// `Tactics::restore`, where the options allow searched tactics.
std::unique_ptr<const Executor> restore_tactic(const PackedLayout& layout, Device device,
                                               const LinearOptions& options, std::int64_t tokens,
                                               const std::string& tactic);

/// The `TuningKey::problem` of a layer.
std::string describe_problem(const LayerSpec& spec, const LinearOptions& options);

/// What copies of a layer share, whichever buffer they read. Making it consults the tuning cache.
struct LayerPlan {
  LayerPlan(const LayerSpec& spec, Device location, const LinearOptions& options);

  [[nodiscard]] Pipeline pipeline(const Executor& executor) const { return {layout, jobs, executor}; }

  PackedLayout layout;
  Device device;
  const Jobs& jobs;
  bool dependent_launch;
  TunedTable table;
};

}  // namespace garfish::detail
