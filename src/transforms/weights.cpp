#include "garfish/weights.hpp"

#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"

namespace garfish {

Weights Weights::dense(const ConstMatrix& values, const ConstMatrix& bias) {
  detail::check_float("the dense matrix", values);
  Weights weights;
  weights.scheme = Scheme::parse(name(values.dtype));
  weights.codes = values;
  weights.bias = bias;
  const detail::WeightsView checked(weights);
  return weights;
}

Weights Weights::to(Device target, Stream stream) const {
  const detail::WeightsView checked(*this);
  if (device() == target) return *this;
  Weights result = *this;
  result.owners.clear();
  for (ConstMatrix* part : {&result.codes, &result.scales, &result.zeros, &result.pre_scale, &result.bias,
                            &result.channel_scale, &result.input_order}) {
    result.owners.push_back(detail::move_to(*part, target, stream).owner());
  }
  return result;
}

void dequantize(const Weights& weights, const Matrix& dense, Stream stream) {
  const detail::WeightsView view(weights);
  detail::check_float_output("the dense matrix", dense, view.outputs(), view.inputs(), weights.device());
  if (!weights.device().is_cuda()) detail::check_group_values(view);
  detail::backend_of(dense.device).jobs().run(detail::Dequantize{view, dense}, stream);
}

}  // namespace garfish
