#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "backend/executor.hpp"
#include "garfish/linear.hpp"
#include "weights/experts_layout.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// The tactic of a dense layer on a GPU that takes cuBLASLt's own first choice for each call.
inline constexpr std::string_view heuristic_tactic = "cuBLASLt heuristic";

/// The ways in which a device can run a layer's product.
class Tactics : public Interface {
 public:
  /// The tactics that the cost model chooses among, ready for use; at least one.
  [[nodiscard]] virtual Executors executors(const PackedLayout& layout,
                                            const LinearOptions& options) const = 0;
  /// The same for a layer of experts. Experts have no further tactics to `search` for.
  [[nodiscard]] virtual Executors experts_executors(const ExpertsLayout& layout,
                                                    const LinearOptions& options) const = 0;
  /// Enters tactics that are too many to list, or too slow to make for every layer, the most promising first.
  virtual void search(const PackedLayout& /*layout*/, const LinearOptions& /*options*/,
                      std::int64_t /*tokens*/, Contest& /*contest*/) const {}
  /// Rebuilds a tactic of `search` from its name. Null unless the name is one of those, and the tactic can
  /// run this many tokens.
  [[nodiscard]] virtual std::unique_ptr<const Executor> restore(const PackedLayout& /*layout*/,
                                                                const LinearOptions& /*options*/,
                                                                std::int64_t /*tokens*/,
                                                                const std::string& /*name*/) const {
    return nullptr;
  }
  /// Describes everything about the hardware, our kernels and the vendor's that can change which tactic is
  /// fastest.
  [[nodiscard]] virtual std::string tuning_environment() const = 0;
};

}  // namespace garfish::detail
