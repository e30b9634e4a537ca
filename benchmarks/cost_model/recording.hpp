#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "cases.hpp"
#include "cuda/tactics/cost_model.hpp"

// What `record_times` measured, beside what the cost model needs to estimate it. None of this needs a GPU.

namespace garfish::costs {

using detail::gpu::Costs;

/// A layer on one GPU, and the ways to run it with Garfish's own kernels.
struct Layer {
  const Case& kind;
  detail::gpu::GpuProperties gpu;
  detail::PackedLayout layout;
  std::vector<detail::gpu::KernelTactic> tactics;
};

using Clusters = decltype(detail::gpu::LoadedKernel::clusters_at_once);

/// Null if its format was not built.
std::shared_ptr<const Layer> layer_on(const detail::gpu::GpuProperties& gpu, const Clusters& clusters_at_once,
                                      const Case& kind, std::int64_t outputs, std::int64_t inputs);

struct Timed {
  std::string name;
  const detail::gpu::KernelTactic* tactic;  ///< Null for one with cuBLASLt.
  double us;                                ///< As recorded, times its slowdown in models.
};

struct Problem {
  std::shared_ptr<const Layer> layer;
  std::int64_t tokens;
  std::vector<Timed> times;

  [[nodiscard]] double estimate_us(const Timed& timed, const Costs& costs) const;
  /// The recorded tactic with the least estimate.
  [[nodiscard]] const Timed& choice(const Costs& costs) const;
  [[nodiscard]] const Timed& fastest() const;
  /// Whether the cost model would rather take a tactic that was not recorded.
  [[nodiscard]] bool prefers_untimed(const Costs& costs) const;
  [[nodiscard]] std::string description() const;
};

/// Leaves out the tactics that no longer exist, and the formats that were not built.
std::vector<Problem> read_recording(const std::filesystem::path& path);

}  // namespace garfish::costs
