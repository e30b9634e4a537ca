#include "weights/experts_layout.hpp"

#include "core/errors.hpp"
#include "weights/mixture.hpp"

namespace garfish::detail {

ExpertsLayout::ExpertsLayout(const ExpertsSpec& experts)
    : spec(experts), up(spec.up), down(spec.down), expert_stride(up.size + down.size) {
  check_mixture(spec.mixture);
  require(spec.down.outputs == spec.up.inputs && spec.down.inputs == spec.up.y_columns(),
          "an expert's up projection takes ", spec.up.inputs, " inputs to ", spec.up.y_columns(),
          ", but its down projection takes ", spec.down.inputs, " to ", spec.down.outputs);
  require(spec.down.activation_dtype == spec.up.activation_dtype, "an expert's up projection is for ",
          name(spec.up.activation_dtype), " but its down projection for ", name(spec.down.activation_dtype));
  require(!spec.down.gate, "an expert's down projection cannot have a gate");
  require(!spec.up.gate || spec.mixture.activation == Activation::none,
          "Mixture::activation is given but the experts have a gate");
}

}  // namespace garfish::detail
