#pragma once

#include <optional>
#include <string>

#include "api/random_problems.hpp"
#include "diagnostics/output_check.hpp"
#include "support/guarded_memory.hpp"
#include "support/input_scales.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {

/// Memory for each operand of one call at a time.
struct CallMemory {
  explicit CallMemory(Device device)
      : x(device),
        y(device),
        alpha(device),
        input_residual(device),
        input_sum(device),
        residual(device),
        normed(device),
        workspace(device) {}

  GuardedMemory x;
  GuardedMemory y;
  GuardedMemory alpha;
  GuardedMemory input_residual;
  GuardedMemory input_sum;
  GuardedMemory residual;
  GuardedMemory normed;
  GuardedMemory workspace;
};

/// A call with random options, and its reference. Its operands have the same values wherever a run puts them.
class RandomCall {
 public:
  RandomCall(Dice& dice, const Weights& weights, const LayerSpec& spec, CallMemory& memory);

  [[nodiscard]] std::int64_t tokens() const { return tokens_; }

  /// Places the operands anew, makes the call, and throws if anything that it wrote is wrong. Returns the
  /// worst error of y, as a fraction of its bound. `description` says what is running.
  double run(Dice& dice, const Linear& layer, std::string& description);

 private:
  enum class Residual { none, apart, in_y, one_row };

  void choose_input(Dice& dice);
  void choose_output(Dice& dice);
  /// x as the product meets it.
  [[nodiscard]] ConstMatrix reference_input(Dice& dice);

  [[nodiscard]] Matrix place_x(Dice& dice) const;
  [[nodiscard]] Matrix place_rows(Dice& dice, GuardedMemory& memory, DType dtype, std::int64_t columns) const;
  [[nodiscard]] ConstMatrix place_residual(Dice& dice, const Matrix& y) const;
  void place_input_sum(Dice& dice, const Matrix& x, ForwardOptions& options) const;
  [[nodiscard]] std::int64_t y_columns() const {
    return options_.ungated ? spec_.outputs : spec_.y_columns();
  }

  LayerSpec spec_;
  CallMemory& memory_;
  Device device_;
  std::int64_t tokens_;
  std::uint64_t seed_;
  DType x_dtype_;
  DType y_dtype_;
  bool has_input_residual_ = false;
  Residual residual_ = Residual::none;
  ForwardOptions options_;  ///< Without the matrices that each run places.
  std::optional<InputScales> scales_;
  std::optional<Tensor> norm_weight_;
  std::optional<Tensor> next_norm_weight_;
  std::optional<Tensor> normed_input_;
  std::vector<float> input_sums_;
  std::optional<detail::OutputCheck> check_;
};

}  // namespace garfish::testing
