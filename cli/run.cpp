#include <fmt/ranges.h>

#include <algorithm>

#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/linear.hpp"
#include "owned_matrix.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

constexpr std::string_view input_suffix = ".x";

/// One layer to apply.
struct Call {
  std::string layer;
  bool is_dense = false;
  TensorSpec y;
};

Call plan_call(const Checkpoint& checkpoint, const std::string& name, const Tensor& x,
               std::optional<DType> dtype) {
  const std::string layer = name.substr(0, name.size() - input_suffix.size());
  const bool is_dense = std::ranges::count(checkpoint.dense_layers(), layer) > 0;
  // Only the shape is used, so the views may outlive their owners.
  const ConstMatrix weights =
      is_dense ? checkpoint.tensors().read(layer + ".weight").matrix : checkpoint.weights(layer).codes;
  if (x.shape.empty() || x.shape.back() != weights.columns) {
    throw std::runtime_error(fmt::format("tensor '{}' has the shape [{}], but its layer has {} inputs", name,
                                         fmt::join(x.shape, ", "), weights.columns));
  }
  TensorSpec y{layer + ".y", dtype.value_or(x.matrix.dtype == DType::f16 ? DType::f16 : DType::bf16),
               x.shape};
  y.shape.back() = weights.rows;
  return {layer, is_dense, y};
}

OwnedMatrix apply(const Weights& weights, const ConstMatrix& x, Device device, const LinearOptions& options) {
  const OwnedMatrix local = OwnedMatrix::converted(x, x.dtype, device);
  const Linear layer(weights, x.dtype, device, options);
  const Buffer workspace(layer.workspace_size(x.rows), device);
  OwnedMatrix y(x.dtype, x.rows, weights.outputs(), device);
  layer.forward(local.view, y.view, workspace.bytes());
  synchronize(device);
  return y;
}

/// A layer whose parts are not all of x's type runs in f32, so that none of them is rounded. On a GPU only
/// cuBLASLt does that, so a batch-invariant one stays on the CPU.
OwnedMatrix apply_dense(const TensorFile& tensors, const std::string& layer, const ConstMatrix& x,
                        Device device, const LinearOptions& options) {
  const Tensor values = tensors.read(layer + ".weight");
  const Tensor bias = tensors.contains(layer + ".bias") ? tensors.read(layer + ".bias") : Tensor();
  const bool has_bias = bias.matrix.data != nullptr;
  if (values.matrix.dtype == x.dtype && (!has_bias || bias.matrix.dtype == x.dtype))
    return apply(Weights::dense(values.matrix, bias.matrix), x, device, options);

  const auto widened = [](const ConstMatrix& matrix) { return OwnedMatrix::converted(matrix, DType::f32); };
  const OwnedMatrix wide = apply(Weights::dense(widened(values.matrix).view, widened(bias.matrix).view),
                                 widened(x).view, options.batch_invariant ? Device::cpu() : device, options);
  OwnedMatrix y(x.dtype, x.rows, wide.view.columns, wide.view.device);
  convert(wide.view, y.view);
  synchronize(y.view.device);
  return y;
}

}  // namespace

void execute(const RunCommand& command, Device device) {
  announce(device);
  const Checkpoint checkpoint = Checkpoint::open(command.checkpoint);
  const TensorFile inputs = TensorFile::open(command.input);
  std::vector<Call> calls;
  std::vector<TensorSpec> outputs;
  for (const std::string& name : inputs.names()) {
    if (!name.ends_with(input_suffix)) continue;
    outputs.push_back(calls.emplace_back(plan_call(checkpoint, name, inputs.read(name), command.dtype)).y);
  }
  if (calls.empty()) {
    throw std::runtime_error(fmt::format("'{}' has no tensor named after a layer, such as '{}{}'",
                                         command.input, checkpoint.layers().front(), input_suffix));
  }

  const LinearOptions options = command.options.resolved();
  TensorFileWriter writer(command.output.path, outputs, command.output.if_exists());
  for (const Call& call : calls) {
    const OwnedMatrix x =
        OwnedMatrix::converted(inputs.read(call.layer + std::string(input_suffix)).matrix, call.y.dtype);
    const OwnedMatrix y = call.is_dense
                              ? apply_dense(checkpoint.tensors(), call.layer, x.view, device, options)
                              : apply(checkpoint.weights(call.layer), x.view, device, options);
    writer.write(call.y.name, y.view);
  }
  writer.commit();
  say("Wrote the outputs of {} to {}", counted(calls.size(), "layer"), command.output.path);
}

}  // namespace garfish::cli
