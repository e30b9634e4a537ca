#include "apply.hpp"

namespace garfish::cli {
namespace {

OwnedMatrix apply_as_is(const Weights& weights, const ConstMatrix& x, Device device,
                        const LinearOptions& options) {
  const OwnedMatrix local = OwnedMatrix::converted(x, x.dtype, device);
  const Linear layer(weights, x.dtype, device, options);
  const Buffer workspace(layer.workspace_size(x.rows), device);
  OwnedMatrix y(x.dtype, x.rows, weights.outputs(), device);
  layer.forward(local.view, y.view, workspace.bytes());
  synchronize(device);
  return y;
}

/// Dense weights of another type than x's run in f32, so that neither is rounded.
OwnedMatrix apply_widened(const Weights& weights, const ConstMatrix& x, Device device,
                          const LinearOptions& options) {
  const auto widened = [](const ConstMatrix& matrix) { return OwnedMatrix::converted(matrix, DType::f32); };
  const OwnedMatrix values = widened(weights.codes);
  const OwnedMatrix bias = widened(weights.bias);
  Weights wide_weights = Weights::dense(values.view, bias.view);
  wide_weights.pre_scale = weights.pre_scale;
  const OwnedMatrix wide =
      apply_as_is(wide_weights, widened(x).view, device_for(DType::f32, options, device), options);
  OwnedMatrix y(x.dtype, x.rows, wide.view.columns, wide.view.device);
  convert(wide.view, y.view);
  synchronize(y.view.device);
  return y;
}

}  // namespace

OwnedMatrix apply(const Weights& weights, const ConstMatrix& x, Device device, const LinearOptions& options) {
  const bool is_mixed = weights.scheme.is_dense() && weights.codes.dtype != x.dtype;
  return is_mixed ? apply_widened(weights, x, device, options) : apply_as_is(weights, x, device, options);
}

}  // namespace garfish::cli
