#pragma once

#include <string>

#include "layer/experts_pipeline.hpp"
#include "layer/tuned_table.hpp"

namespace garfish::detail {

/// As their namesakes for a linear layer.
TacticTable untuned_table(const ExpertsLayout& layout, Device device, const LinearOptions& options);
std::string describe_problem(const ExpertsSpec& spec, const LinearOptions& options);

/// What copies of a layer of experts share, whichever buffer they read. Making it consults the tuning cache.
struct ExpertsPlan {
  ExpertsPlan(const ExpertsSpec& spec, Device location, const LinearOptions& options);

  [[nodiscard]] ExpertsPipeline pipeline(const Executor& executor) const {
    return {layout, backend, executor};
  }

  ExpertsLayout layout;
  Device device;
  const Backend& backend;
  bool dependent_launch;
  TunedTable table;
};

}  // namespace garfish::detail
