#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "core/random.hpp"
#include "garfish/linear.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {

/// Random choices that a seed fixes with any compiler, as the standard distributions do not.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t bits() { return detail::random_bits(seed_, throws_++); }
  std::int64_t below(std::int64_t end) { return static_cast<std::int64_t>(bits() % end); }
  bool one_in(int count) { return below(count) == 0; }
  /// From 1 to a limit, which is `least_limit` doubled up to `doublings` times.
  std::int64_t size(std::int64_t least_limit, int doublings) {
    return 1 + below(least_limit << below(doublings + 1));
  }
  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[below(std::ssize(values))];
  }

 private:
  std::uint64_t seed_;
  std::int64_t throws_ = 0;
};

struct Seeds {
  std::int64_t first;
  std::int64_t count;
};

/// The seeds that GARFISH_TEST_SEED names, as "7" or as "1000-1999". Without it, so many from 0 on.
Seeds seeds_to_run(std::int64_t usual_count);

Activation random_activation(Dice& dice);

/// `weight` gets the memory of the norm's.
RmsNorm random_norm(Dice& dice, DType dtype, std::int64_t columns, Device device,
                    std::optional<Tensor>& weight);

/// Any valid layer that the reference has the time for on this device.
LayerSpec random_spec(Dice& dice, Device device);

/// Any that a linear layer with this spec takes on this device.
LinearOptions random_options(Dice& dice, const LayerSpec& spec, Device device);

std::int64_t random_tokens(Dice& dice, const LayerSpec& spec, Device device);

/// Where a matrix lies.
struct Placement {
  Matrix shape;        ///< Without memory.
  std::size_t offset;  ///< Bytes past a multiple of 256.
};

/// Contiguous rows, as y needs, with any gap between them and any alignment.
Placement random_rows(Dice& dice, DType dtype, std::int64_t rows, std::int64_t columns);

/// The same, or now and then transposed or with gaps between the columns.
Placement random_strides(Dice& dice, DType dtype, std::int64_t rows, std::int64_t columns);

}  // namespace garfish::testing
