#include "garfish/quantizer.hpp"

#include <array>
#include <bit>

#include "arrays.hpp"

namespace garfish::python {
namespace {

Borrowed borrow(const char* argument, const ArrayLike& object, std::size_t rank, Stream stream,
                Access access = Access::read) {
  Borrowed array(argument, object, access, stream);
  array.check_rank(rank);
  return array;
}

void construct(Quantizer* self, const ArrayLike& dense, const SchemeLike& scheme,
               const OptionalArray& importance, float shared_magnitude, float input_magnitude,
               std::uintptr_t stream_handle) {
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed values = borrow("dense", dense, 2, stream);
  std::optional<Borrowed> factors;
  if (importance && !importance->is_none()) factors = borrow("importance", *importance, 1, stream);
  const QuantizerOptions options{factors ? factors->matrix() : Matrix(), shared_magnitude, input_magnitude};
  const nb::gil_scoped_release unlocked;
  new (self) Quantizer(values.matrix(), scheme_of(scheme), options, stream);
}

void round_inputs(Quantizer& quantizer, const ArrayLike& inputs, const ArrayLike& values,
                  const ArrayLike& feedback, const ArrayLike& errors, std::uintptr_t stream_handle) {
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const std::array arrays{borrow("inputs", inputs, 1, stream), borrow("values", values, 2, stream),
                          borrow("feedback", feedback, 2, stream),
                          borrow("errors", errors, 2, stream, Access::write)};
  const nb::gil_scoped_release unlocked;
  quantizer.round(arrays[0].matrix(), arrays[1].matrix(), arrays[2].matrix(), arrays[3].matrix(), stream);
}

}  // namespace

void bind_quantizer(nb::module_& module) {
  nb::class_<Quantizer>(
      module, "Quantizer",
      "The library's side of calibration, as quantizer.hpp describes it. The package does not\n"
      "export this.")
      .def("__init__", &construct, "dense"_a, "scheme"_a, nb::kw_only(), "importance"_a = nb::none(),
           "shared_magnitude"_a = 0.0F, "input_magnitude"_a = 0.0F, "stream"_a = 0,
           "Fixes the grids, by a search in which each input's squared error counts by its importance.")
      .def_ro_static("max_inputs", &Quantizer::max_inputs, "The most that one call rounds.")
      .def("round", &round_inputs, "inputs"_a, "values"_a, "feedback"_a, "errors"_a, nb::kw_only(),
           "stream"_a = 0, "Chooses these inputs' codes in turn, each making up for the errors before it.")
      .def_prop_ro(
          "weights", [](const Quantizer& quantizer) { return quantizer.weights(); },
          "Views, whose codes a later `round` changes.");
}

}  // namespace garfish::python
