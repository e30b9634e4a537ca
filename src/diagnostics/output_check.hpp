#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.hpp"
#include "garfish/diagnostics.hpp"
#include "reference/judging.hpp"

namespace garfish::detail {

/// How many multiplications the reference may use. A thorough check then takes about a tenth of a second on a
/// CPU, and less on a GPU.
std::int64_t affordable_products(Device device, Effort effort);

/// The reference result for one input, kept on its device to judge any number of outputs. A layer of
/// w4a8-fast has two, with its weights rounded and as they are. One limit that was wide enough for both would
/// let many faults pass.
class OutputCheck {
 public:
  /// `weights` and `x` are on one device. Outputs are sampled if all would take over `max_products` products.
  OutputCheck(const Weights& weights, const ConstMatrix& x, float alpha, std::int64_t max_products)
      : OutputCheck(weights, x, {.alpha = alpha}, x.dtype, x.dtype, max_products) {}
  /// The same for any call. It reads the options' residual now. If they have a norm, x is its result.
  OutputCheck(const Weights& weights, const ConstMatrix& x, const ForwardOptions& options,
              DType activation_dtype, DType output_dtype, std::int64_t max_products);
  /// The same for the last step of a layer of experts.
  OutputCheck(const RouteRows& terms, std::int64_t max_products);

  /// Waits for the default stream. The test of noise assumes that x has random signs.
  [[nodiscard]] Verification operator()(const ConstMatrix& y) const;

 private:
  struct Reference {
    Buffer expectations;
    double noise_limit;
  };

  OutputCheck(OutputSample sample, Device device);

  /// Returns the room for its expectations.
  Expectation* add_reference(double noise_limit);
  [[nodiscard]] Verification compare(const ConstMatrix& y, const Reference& reference) const;

  OutputSample sample_;
  std::vector<Reference> references_;
  Buffer summaries_;
};

}  // namespace garfish::detail
