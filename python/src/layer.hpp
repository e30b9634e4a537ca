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
  std::optional<Borrowed> packed;  ///< Where `linear` runs over the caller's memory.
};

/// A number, or an array of one f32 on the layer's device.
using Alpha = ArrayLike;

/// Runs `layer`, and sums the result over the ranks of `communicator` unless that is null.
nb::object multiply(const Communicator* communicator, const Layer& layer, const ArrayLike& x,
                    const OptionalArray& out, const OptionalArray& workspace, std::uintptr_t stream_handle,
                    const Alpha& alpha, const OptionalArray& input_scales, bool swizzled_scales);

/// The signature of a method that takes the arguments of `multiply` from x on.
#define GARFISH_MULTIPLY_ARGUMENTS(signature_start)                                           \
  "x"_a, nb::kw_only(),                                                                       \
      "out"_a = nb::none(), "workspace"_a = nb::none(), "stream"_a = 0, "alpha"_a = 1.0F,     \
      "input_scales"_a = nb::none(), "swizzled_scales"_a = false,                             \
      nb::sig(signature_start                                                                 \
              "x: garfish._protocols.SupportsDLPack, *, "                                     \
              "out: garfish._protocols.SupportsDLPack | None = None, "                        \
              "workspace: garfish._protocols.SupportsDLPack | None = None, stream: int = 0, " \
              "alpha: float | garfish._protocols.SupportsDLPack = 1.0, "                      \
              "input_scales: garfish._protocols.SupportsDLPack | None = None, "               \
              "swizzled_scales: bool = False) -> typing.Any")

}  // namespace garfish::python
