#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "garfish/activation.hpp"
#include "garfish/error.hpp"
#include "garfish/scheme.hpp"

namespace garfish::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

void bind_arrays(nb::module_& module);
void bind_scheme(nb::module_& module);
void bind_gate(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_quantizer(nb::module_& module);
void bind_expert_weights(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_model(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_router(nb::module_& module);
void bind_verification(nb::module_& module);
void bind_tuning(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_communicator(nb::module_& module);

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

[[noreturn]] inline void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

/// The place of `name` among `names`, which is the value of its enumerator.
std::size_t choose(std::string_view argument, const std::string& name,
                   std::span<const std::string_view> names);

/// Reads "f32", "f16" or "bf16".
DType float_dtype(const std::string& name);

Activation activation_of(const std::string& name);
std::string_view name_of(Activation activation);

using SchemeLike = std::variant<Scheme, std::string>;
Scheme scheme_of(const SchemeLike& scheme);

}  // namespace garfish::python
