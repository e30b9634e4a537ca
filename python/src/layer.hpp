#pragma once

#include <cstdint>
#include <optional>

#include "arrays.hpp"
#include "garfish/communicator.hpp"
#include "garfish/linear.hpp"

namespace garfish::python {

/// What Python knows as Linear.
struct Layer {
  Linear linear;
  LinearOptions options;
  std::optional<Borrowed> packed;  ///< Unless `linear` owns its memory.
};

/// Runs `layer`, and sums the result over the ranks of `communicator` unless that is null.
nb::object multiply(const Communicator* communicator, const Layer& layer, const ArrayLike& x,
                    const OptionalArray& out, const OptionalArray& workspace, std::uintptr_t stream_handle,
                    float alpha);

}  // namespace garfish::python
