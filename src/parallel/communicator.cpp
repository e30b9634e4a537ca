#include "garfish/communicator.hpp"

#include "core/errors.hpp"
#include "layer/experts_pipeline.hpp"
#include "layer/layer_plan.hpp"
#include "layer/operands.hpp"
#include "parallel/connection.hpp"
#include "weights/mixture.hpp"

namespace garfish {
namespace {

using detail::require;

void check_device(Device layer, Device communicator) {
  if (layer != communicator) {
    detail::fail(ErrorCode::invalid_argument, "the layer is on ", layer.name(),
                 " but the communicator is on ", communicator.name());
  }
}

void check_result(const detail::Request& request, const Matrix& y) {
  require(y.dtype == DType::f16 || y.dtype == DType::bf16, "y is ", name(y.dtype),
          " but a communicator sums f16 or bf16");
  require(y.rows <= request.max_tokens && y.columns <= request.max_outputs, "y is [", y.rows, ", ", y.columns,
          "] but the communicator was made for at most [", request.max_tokens, ", ", request.max_outputs,
          "]");
}

}  // namespace

Communicator::Communicator(const Group& group, Device device, std::int64_t max_tokens,
                           std::int64_t max_outputs, const CommunicatorOptions& options)
    : connection_(std::make_shared<detail::Connection>(
          detail::connect(group, {device, max_tokens, max_outputs, options}))) {}

void Communicator::forward(const Linear& layer, const ConstMatrix& x, const Matrix& y,
                           std::span<std::byte> workspace, Stream stream,
                           const ForwardOptions& options) const {
  check();
  check_device(layer.device(), device());
  require(rank() == 0 || !layer.spec().has_bias, "the layer of rank ", rank(),
          " has a bias, but only that of rank 0 may: the sum would hold it more than once");
  require(!layer.spec().gate && options.activation == Activation::none,
          "a sum over ranks cannot have a gate or an activation, since each rank has only a part of it");
  require(options.norm.weight.data == nullptr,
          "a sum over ranks cannot have a norm, since each rank has only some columns of x; use next_norm");
  detail::check_operands(layer.spec(), device(), x, y, options);
  check_result(connection_->request, y);
  if (x.rows == 0) {
    all_reduce(y, y, stream);
    return;
  }

  // A transport may give the product another y, so the workspace has to serve any.
  const detail::Pipeline pipeline = layer.plan_->pipeline(layer.executor(x.rows));
  detail::Call call = layer.call_of(x, y, stream, options);
  call.workspace = detail::checked_workspace(workspace, pipeline.workspace_size(x.rows), x, y, options);
  if (connection_->reducer) {
    pipeline.run(call, *connection_->reducer, connection_->spare.data());
  } else {
    pipeline.run(call);
  }
}

void Communicator::forward(const Experts& layer, const ConstMatrix& x, const Routing& routing,
                           const Matrix& y, std::span<std::byte> workspace, Stream stream,
                           const ExpertsForwardOptions& options) const {
  check();
  check_device(layer.device(), device());
  const ExpertsSpec& spec = layer.spec();
  const bool holds_all = spec.mixture.experts == detail::count_all_experts(spec.mixture);
  require(rank() == 0 || !holds_all || !spec.down.has_bias, "rank ", rank(),
          " holds a part of every expert with ",
          "the bias of its down projection, but only rank 0 may: the sum would hold it more than once");
  const detail::ExpertsCall call = layer.call_of(x, routing, y, workspace, stream, options);
  check_result(connection_->request, y);
  if (x.rows == 0) {
    all_reduce(y, y, stream);
  } else if (connection_->reducer) {
    layer.pipeline(x.rows).run(call, *connection_->reducer, connection_->spare.data());
  } else {
    layer.pipeline(x.rows).run(call);
  }
}

void Communicator::all_reduce(const ConstMatrix& x, const Matrix& y, Stream stream) const {
  check();
  check_result(connection_->request, y);
  detail::check_summands(device(), x, y);
  if (!connection_->reducer) {
    if (x.data != y.data) convert(x, y, stream);
  } else if (y.rows == 0 || y.columns == 0) {
    connection_->reducer->sum_nothing(y, stream);
  } else {
    connection_->reducer->all_reduce(x, y, stream);
  }
}

void Communicator::check() const {
  if (!connection_->reducer) return;
  if (const std::optional<std::string> fault = connection_->reducer->fault())
    detail::fail(ErrorCode::communication, "the communicator has failed: ", *fault);
}

void Communicator::wait(Stream stream) const {
  if (connection_->reducer) {
    connection_->reducer->wait(stream);
  } else {
    synchronize(device(), stream);
  }
  check();
}

int Communicator::rank() const {
  return connection_->rank;
}

int Communicator::ranks() const {
  return connection_->ranks;
}

Device Communicator::device() const {
  return connection_->request.device;
}

Transport Communicator::transport() const {
  return connection_->transport;
}

const std::string& Communicator::description() const {
  return connection_->description;
}

}  // namespace garfish
