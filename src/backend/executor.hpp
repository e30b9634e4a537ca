#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/interface.hpp"
#include "formats/input_form.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/matrix.hpp"
#include "weights/finish.hpp"

namespace garfish::detail {

namespace gpu {
struct Exchange;  // Opaque to all but the GPU's executors.
}

/// What the pipeline has to know of an executor, to do the rest of a call for it.
struct ProductTraits {
  InputForm input = {};
  /// Whether it applies a `Finish`, and stores to any y. If not, it leaves outputs in aligned rows, in the
  /// order of the weights' rows, and adds the bias only to those of the activation type.
  bool finishes = true;
  /// It reads and writes rows up to a multiple of this.
  int token_multiple = 1;
  /// The executor reads its weights again for each slab of this many tokens, so a norm needs to keep only one
  /// slab at a time.
  std::int64_t slab_tokens = std::numeric_limits<std::int64_t>::max();
  /// Whether it can be a dependent launch (PDL), and so can the row passes around it.
  bool overlaps = false;
};

/// Activations in the form that an executor asked for.
struct ProductInput {
  ConstMatrix rows;
  GivenScales given_scales = {};  ///< Only for `Encoding::as_given`, when the caller's x is rounded already.
  const float* token_scales = nullptr;
  const float* group_scales = nullptr;  ///< [input tile][token], with M rounded up to `group_token_multiple`.
};

/// What an executor multiplies in one call, with at least one token.
struct Product {
  const std::byte* packed;
  bool settled;  ///< No earlier work on the stream writes to `packed`.
  ProductInput x;
  float alpha;
  const float* device_alpha;  ///< Where this is given, `alpha` is 1.
  Finish finish;
  Matrix y;  ///< With contiguous rows.
  /// Where this is given, the result goes to the inboxes of ranks, and y only gives its shape.
  const gpu::Exchange* exchange;
  std::byte* scratch;  ///< Aligned to `workspace_alignment`.
  bool dependent;      ///< It may start while the kernel before it is finishing.
  Stream stream;
};

/// A tactic prepared for one layer on one device. This base has what choosing and tuning need. An executor
/// serves any number of tokens. A linear layer's are `ProductExecutor`s, and those of experts are
/// `ExpertsExecutor`s.
class Executor : public Interface {
 public:
  /// Unique among a layer's executors. The tuning cache stores it.
  [[nodiscard]] virtual std::string name() const = 0;
  /// The cost model's estimate, which ranks a layer's executors and divides the tuner's budget. `TacticTable`
  /// assumes that it hardly ever falls with more tokens; if it does, the executor may be missed where it
  /// would have won.
  [[nodiscard]] virtual double estimated_us(std::int64_t tokens) const = 0;
  /// A call's time between the unlike layers of a model, over its time in a chain of one layer, which is all
  /// that the tuner can measure. `estimated_us` includes it.
  [[nodiscard]] virtual double slowdown_in_models() const { return 1; }
  /// Bytes of scratch that its products need. Never less for more tokens.
  [[nodiscard]] virtual std::size_t scratch_size(std::int64_t /*tokens*/) const { return 0; }
  /// For batch invariance. Executors of a layer that return the same name give a row the same bits, in any
  /// batch and at any place in it. Empty if this executor cannot promise that even for itself.
  [[nodiscard]] virtual std::string summation_order() const { return {}; }
};

/// Runs a linear layer's product alone; `Pipeline` does what comes before and after.
class ProductExecutor : public Executor {
 public:
  [[nodiscard]] virtual ProductTraits traits() const = 0;
  /// Whether the product can store straight to the inboxes of this exchange.
  [[nodiscard]] virtual bool can_push(const gpu::Exchange& /*exchange*/) const { return false; }
  /// Our code in it does not allocate, lock or wait for the device.
  virtual void run(const Product& product) const = 0;
};

using Executors = std::vector<std::unique_ptr<const Executor>>;

/// Where a back end enters the tactics that it searches for.
class Contest : public Interface {
 public:
  /// Whether there is time for another.
  [[nodiscard]] virtual bool is_open() const = 0;
  /// Times the executor. Returns its microseconds for a call, or nothing if it failed.
  virtual std::optional<double> enter(std::unique_ptr<const Executor> executor) = 0;
};

}  // namespace garfish::detail
