#include "garfish/tuning.hpp"

#include <nanobind/stl/vector.h>

#include "layer.hpp"

namespace garfish::python {
namespace {

template <class Layer>
TuningReport tune_layer(const Held<Layer>& held, std::int64_t max_tokens, double budget_seconds, bool retune,
                        const std::vector<std::int64_t>& tokens) {
  const auto heed_interrupts = [](std::int64_t, std::size_t, std::size_t) {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  return tune(held.layer.spec(), held.layer.device(), held.options,
              {.max_tokens = max_tokens,
               .budget_seconds = budget_seconds,
               .retune = retune,
               .progress = heed_interrupts,
               .tokens = tokens});
}

template <class Layer>
void bind_tune(nb::module_& module) {
  const TuneOptions defaults;
  module.def("tune", &tune_layer<Layer>, "layer"_a, nb::kw_only(), "max_tokens"_a = defaults.max_tokens,
             "budget_seconds"_a = defaults.budget_seconds, "retune"_a = defaults.retune,
             "tokens"_a = defaults.tokens, WithoutGil(),
             "Times the layer's tactics and adds the fastest to its cache, for such layers made afterwards.\n"
             "Given `tokens`, it tunes only the ranges that hold those numbers, whatever `max_tokens` says.");
}

}  // namespace

void bind_tuning(nb::module_& module) {
  nb::class_<TunedRange>(module, "TunedRange", "The fastest tactic for one range of token counts.")
      .def_ro("first_tokens", &TunedRange::first_tokens, "The least count that the tactic serves.")
      .def_ro("last_tokens", &TunedRange::last_tokens, "The greatest, and the one that was timed.")
      .def_ro("tactic", &TunedRange::tactic, "Its name, whose form may change in any version.")
      .def_ro("us", &TunedRange::us, "Microseconds for a call.")
      .def_ro("untuned_us", &TunedRange::untuned_us,
              "The same for the cost model's choice, unless that failed.");
  nb::class_<TuningReport>(module, "TuningReport", "What `tune` found.")
      .def_ro("ranges", &TuningReport::ranges, "In ascending order.")
      .def_ro("complete", &TuningReport::complete, "Whether the budget reached every range.")
      .def_ro("saved", &TuningReport::saved, "False if the cache's file could not be written.");
  bind_tune<Linear>(module);
  bind_tune<Experts>(module);
}

}  // namespace garfish::python
