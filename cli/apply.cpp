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

OwnedMatrix apply_as_is(const ExpertWeights& weights, const ConstMatrix& x, const Routing& routing,
                        Device device, const LinearOptions& options) {
  const OwnedMatrix local = OwnedMatrix::converted(x, x.dtype, device);
  const OwnedMatrix ids = OwnedMatrix::copied(routing.ids, device);
  const OwnedMatrix route_weights = OwnedMatrix::copied(routing.weights, device);
  const Experts layer(weights, x.dtype, device, options);
  const Buffer workspace(layer.workspace_size(x.rows), device);
  OwnedMatrix y(x.dtype, x.rows, x.columns, device);
  layer.forward(local.view, {ids.view, route_weights.view}, y.view, workspace.bytes());
  synchronize(device);
  return y;
}

// Dense weights of another type than x's run in f32, so that neither is rounded.

OwnedMatrix widened(const ConstMatrix& matrix) {
  return OwnedMatrix::converted(matrix, DType::f32);
}

Weights widened(Weights dense) {
  dense.scheme = Scheme::parse("f32");
  for (ConstMatrix* part : {&dense.codes, &dense.bias}) {
    if (part->data == nullptr) continue;
    const OwnedMatrix wide = widened(*part);
    *part = wide.view;
    dense.owners.push_back(wide.memory.owner());
  }
  return dense;
}

OwnedMatrix narrowed(const OwnedMatrix& wide, DType dtype) {
  OwnedMatrix y(dtype, wide.view.rows, wide.view.columns, wide.view.device);
  convert(wide.view, y.view);
  synchronize(y.view.device);
  return y;
}

}  // namespace

OwnedMatrix apply(const Weights& weights, const ConstMatrix& x, Device device, const LinearOptions& options) {
  if (!weights.scheme.is_dense() || weights.codes.dtype == x.dtype)
    return apply_as_is(weights, x, device, options);
  return narrowed(
      apply_as_is(widened(weights), widened(x).view, device_for(DType::f32, options, device), options),
      x.dtype);
}

OwnedMatrix apply(const ExpertWeights& weights, const ConstMatrix& x, const Routing& routing, Device device,
                  const LinearOptions& options) {
  const auto [up, down] = weights.expert(0);
  if (!up.scheme.is_dense() || !down.scheme.is_dense() ||
      (up.codes.dtype == x.dtype && down.codes.dtype == x.dtype))
    return apply_as_is(weights, x, routing, device, options);
  const ExpertWeights wide{weights.mixture, [&weights](std::int32_t index) {
                             const Expert narrow = weights.expert(index);
                             return Expert{widened(narrow.up), widened(narrow.down)};
                           }};
  return narrowed(apply_as_is(wide, widened(x).view, routing, device, options), x.dtype);
}

}  // namespace garfish::cli
