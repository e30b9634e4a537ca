#pragma once

// The calls that enqueue work on a caller's arrays.

#include <cstdint>
#include <optional>

#include "garfish/communicator.hpp"
#include "layer.hpp"

namespace garfish::python {

/// What Python knows as RmsNorm. Each call borrows the weight anew, in the order of its own stream.
struct Norm {
  ArrayLike weight;
  float epsilon;
  float weight_offset;
};

/// A number, or an array of one f32 on the layer's device.
using Alpha = ArrayLike;

/// Runs `layer`, and sums the result over the ranks of `communicator` unless that is null.
nb::object multiply(const Communicator* communicator, const Held<Linear>& held, const ArrayLike& x,
                    const OptionalArray& out, const OptionalArray& workspace, std::uintptr_t stream_handle,
                    const Alpha& alpha, const OptionalArray& input_scales, bool swizzled_scales,
                    const Norm* norm, const OptionalArray& input_residual, const OptionalArray& input_sum,
                    const std::string& activation, bool ungated, const OptionalArray& residual,
                    const Norm* next_norm, const OptionalArray& normed,
                    const std::optional<std::string>& out_dtype);

/// The same for experts.
nb::object mix(const Communicator* communicator, const Held<Experts>& held, const ArrayLike& x,
               const ArrayLike& ids, const ArrayLike& weights, const OptionalArray& out,
               const OptionalArray& workspace, std::uintptr_t stream_handle, const OptionalArray& residual,
               const Norm* next_norm, const OptionalArray& normed,
               const std::optional<std::string>& out_dtype);

/// Either of them with no communicator.
template <class... Arguments>
auto on_one_device(nb::object (*function)(const Communicator*, Arguments...)) {
  return [function](Arguments... arguments) { return function(nullptr, arguments...); };
}

#define GARFISH_OPTIONAL_ARRAY(name) name ": garfish._protocols.SupportsDLPack | None = None, "

// clang-format off
/// The signature of a method that takes the arguments of `multiply` from x on.
#define GARFISH_MULTIPLY_ARGUMENTS(signature_start)                                                        \
  "x"_a, nb::kw_only(), "out"_a = nb::none(), "workspace"_a = nb::none(), "stream"_a = 0,                  \
  "alpha"_a = 1.0F, "input_scales"_a = nb::none(), "swizzled_scales"_a = false,                            \
  "norm"_a = nb::none(), "input_residual"_a = nb::none(), "input_sum"_a = nb::none(),                      \
  "activation"_a = "none", "ungated"_a = false, "residual"_a = nb::none(),                                 \
  "next_norm"_a = nb::none(), "normed"_a = nb::none(), "out_dtype"_a = nb::none(),                         \
  nb::sig(signature_start "x: garfish._protocols.SupportsDLPack, *, "                                      \
          GARFISH_OPTIONAL_ARRAY("out") GARFISH_OPTIONAL_ARRAY("workspace") "stream: int = 0, "            \
          "alpha: float | garfish._protocols.SupportsDLPack = 1.0, "                                       \
          GARFISH_OPTIONAL_ARRAY("input_scales") "swizzled_scales: bool = False, "                         \
          "norm: RmsNorm | None = None, "                                                                  \
          GARFISH_OPTIONAL_ARRAY("input_residual") GARFISH_OPTIONAL_ARRAY("input_sum")                     \
          "activation: str = 'none', ungated: bool = False, " GARFISH_OPTIONAL_ARRAY("residual")           \
          "next_norm: RmsNorm | None = None, " GARFISH_OPTIONAL_ARRAY("normed")                            \
          "out_dtype: str | None = None) -> typing.Any")

/// The same for `mix`.
#define GARFISH_MIX_ARGUMENTS(signature_start)                                                             \
  "x"_a, "ids"_a, "weights"_a, nb::kw_only(), "out"_a = nb::none(), "workspace"_a = nb::none(),            \
  "stream"_a = 0, "residual"_a = nb::none(), "next_norm"_a = nb::none(), "normed"_a = nb::none(),          \
  "out_dtype"_a = nb::none(),                                                                              \
  nb::sig(signature_start "x: garfish._protocols.SupportsDLPack, "                                         \
          "ids: garfish._protocols.SupportsDLPack, weights: garfish._protocols.SupportsDLPack, *, "        \
          GARFISH_OPTIONAL_ARRAY("out") GARFISH_OPTIONAL_ARRAY("workspace") "stream: int = 0, "            \
          GARFISH_OPTIONAL_ARRAY("residual") "next_norm: RmsNorm | None = None, "                          \
          GARFISH_OPTIONAL_ARRAY("normed") "out_dtype: str | None = None) -> typing.Any")
// clang-format on

}  // namespace garfish::python
