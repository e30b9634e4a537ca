#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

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

OwnedMatrix apply_quantized(const Weights& weights, const ConstMatrix& x) {
  const Linear layer(weights, x.dtype, x.device);
  const Buffer workspace(layer.workspace_size(x.rows), x.device);
  OwnedMatrix y(x.dtype, x.rows, weights.outputs(), x.device);
  layer.forward(x, y.view, workspace.bytes());
  synchronize(x.device);
  return y;
}

std::vector<float> floats_of(const ConstMatrix& matrix) {
  std::vector<float> values(matrix.rows * matrix.columns);
  convert(matrix, Matrix(values.data(), DType::f32, {matrix.rows, matrix.columns}));
  return values;
}

/// `Linear` takes only quantized weights, so a dense layer is a plain product on the host.
OwnedMatrix apply_dense(const TensorFile& tensors, const std::string& layer, const ConstMatrix& x) {
  const Tensor stored = tensors.read(layer + ".weight");
  const std::int64_t outputs = stored.matrix.rows;
  const std::vector<float> weights = floats_of(stored.matrix);
  const std::vector<float> inputs = floats_of(x);
  const std::vector<float> bias = tensors.contains(layer + ".bias")
                                      ? floats_of(tensors.read(layer + ".bias").matrix)
                                      : std::vector<float>(outputs);
  std::vector<float> y(x.rows * outputs);
  for (std::int64_t channel = 0; channel < outputs; ++channel) {
    const float* row = weights.data() + channel * x.columns;
    for (std::int64_t token = 0; token < x.rows; ++token) {
      y[token * outputs + channel] = static_cast<float>(
          std::inner_product(row, row + x.columns, inputs.data() + token * x.columns, double{bias[channel]},
                             std::plus(), [](double weight, double input) { return weight * input; }));
    }
  }
  return OwnedMatrix::converted(ConstMatrix(y.data(), DType::f32, {x.rows, outputs}), x.dtype);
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

  TensorFileWriter writer(command.output.path, outputs, command.output.if_exists());
  for (const Call& call : calls) {
    const OwnedMatrix x = OwnedMatrix::converted(inputs.read(call.layer + std::string(input_suffix)).matrix,
                                                 call.y.dtype, call.is_dense ? Device::cpu() : device);
    if (call.is_dense) say("{} is dense, so it runs as a plain product on the CPU", call.layer);
    const OwnedMatrix y = call.is_dense ? apply_dense(checkpoint.tensors(), call.layer, x.view)
                                        : apply_quantized(checkpoint.weights(call.layer), x.view);
    writer.write(call.y.name, y.view);
  }
  writer.commit();
  say("Wrote the outputs of {} to {}", counted(calls.size(), "layer"), command.output.path);
}

}  // namespace garfish::cli
