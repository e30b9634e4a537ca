#include "layer/experts_plan.hpp"

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "layer/layer_plan.hpp"
#include "tuning/invariance.hpp"
#include "weights/mixture.hpp"

namespace garfish::detail {

TacticTable untuned_table(const ExpertsLayout& layout, Device device, const LinearOptions& options) {
  const Backend& backend = backend_of(device);
  backend.jobs().prepare_row_passes(layout.spec.up.activation_dtype);
  backend.dispatcher().prepare();
  Executors executors = backend.tactics().experts_executors(layout, options);
  return TacticTable(options.batch_invariant ? keep_one_summation_order(std::move(executors))
                                             : std::move(executors));
}

std::string describe_problem(const ExpertsSpec& spec, const LinearOptions& options) {
  const Mixture& mixture = spec.mixture;
  return concat("experts ", mixture.experts, " of ", count_all_experts(mixture), ", top ", mixture.top_k,
                mixture.weights_on_input ? ", weights on the input" : "", "; ", describe_problem(spec.up, {}),
                "; ", describe_problem(spec.down, {}), describe_options(options));
}

ExpertsPlan::ExpertsPlan(const ExpertsSpec& spec, Device location, const LinearOptions& options)
    : layout(spec),
      device(location),
      backend(backend_of(device)),
      dependent_launch(options.dependent_launch),
      table(untuned_table(layout, device, options), backend.tactics(), options,
            [&](const LinearOptions& variant) { return describe_problem(spec, variant); }) {}

}  // namespace garfish::detail
