#include "cuda/tactics/cublas_executor.hpp"

#include "cuda/cublas/library.hpp"
#include "cuda/cublas/settings.hpp"
#include "cuda/tactics/cost_model.hpp"

namespace garfish::detail::gpu {

CublasExecutor::CublasExecutor(const GpuProperties& gpu, const PackedLayout& layout,
                               std::size_t cublas_workspace_size)
    : gpu_(gpu),
      handle_(cublas_handle(gpu)),
      layout_(layout),
      cublas_workspace_size_(cublas_workspace_size),
      input_stage_(layout) {}

void CublasExecutor::search(std::int64_t tokens, Contest& contest) const {
  const CublasSettings settings(handle_, shape(tokens));
  const auto time = [&](const Setting& setting) {
    std::unique_ptr<const Executor> executor = pinned(tokens, setting);
    return executor ? contest.enter(std::move(executor)) : std::nullopt;
  };
  explore(settings.space(), settings.suggestions(), time, [&] { return contest.is_open(); });
}

std::unique_ptr<const Executor> CublasExecutor::restore(std::int64_t tokens, const std::string& name) const {
  const std::optional<Setting> setting = parse_cublas_setting(name);
  return setting ? pinned(tokens, *setting) : nullptr;
}

std::unique_ptr<const Executor> CublasExecutor::pinned(std::int64_t tokens, const Setting& setting) const {
  const std::optional<cublasLtMatmulAlgo_t> algorithm = CublasSettings(handle_, shape(tokens)).build(setting);
  if (!algorithm) return nullptr;
  auto executor = std::make_unique<CublasExecutor>(gpu_, layout_, cublas_workspace_size_);
  executor->name_ = describe_cublas_setting(setting);
  executor->algorithm_ = algorithm;
  return executor;
}

DenseShape CublasExecutor::shape(std::int64_t tokens) const {
  const LayerSpec& spec = layout_.spec;
  return {.input_dtype = spec.activation_dtype,
          .output_dtype = spec.activation_dtype,
          .allows_tf32 = spec.scheme.weight_type == WeightType::tf32,
          .has_bias = spec.has_bias,
          .tokens = tokens,
          .outputs = spec.outputs,
          .inputs = spec.inputs,
          .x_stride = aligned_stride(spec.activation_dtype, spec.inputs),
          .weights_stride = layout_.padded_inputs(),
          .y_stride = aligned_stride(spec.activation_dtype, spec.outputs),
          .workspace_size = cublas_workspace_size_};
}

double CublasExecutor::estimated_us(std::int64_t tokens) const {
  return estimate_cublas_us(layout_, gpu_, tokens);
}

std::size_t CublasExecutor::workspace_size(std::int64_t tokens) const {
  return input_stage_.workspace_size(tokens) +
         aligned_copy_size(layout_.spec.activation_dtype, tokens, layout_.spec.outputs) +
         cublas_workspace_size_;
}

std::size_t CublasExecutor::workspace_used(const ConstMatrix& x, const ConstMatrix& y) const {
  return input_stage_.workspace_used(x) +
         (has_aligned_rows(y) ? 0 : aligned_copy_size(y.dtype, y.rows, y.columns)) + cublas_workspace_size_;
}

void CublasExecutor::run(const Call& call) const {
  const DeviceScope scope(gpu_.index);
  Call plain = call;
  plain.dependent_launch = false;
  const ConstMatrix x = input_stage_.prepare(plain);
  std::byte* workspace = call.workspace + input_stage_.workspace_used(call.x);
  Matrix y = call.y;
  if (!has_aligned_rows(y)) {
    y = aligned_copy_at(workspace, y);
    workspace += aligned_copy_size(y.dtype, y.rows, y.columns);
  }

  DenseShape product_shape = shape(x.rows);
  product_shape.x_stride = x.row_stride;
  if (y.rows > 1) product_shape.y_stride = y.row_stride;
  CublasProduct product(handle_, product_shape);
  product.enqueue(algorithm_ && product.accepts(*algorithm_) ? *algorithm_ : product.first_choice(),
                  {.x = x.data,
                   .weights = call.packed,
                   .bias = call.packed + layout_.cublas_bias_offset,
                   .y = y.data,
                   .workspace = workspace,
                   .alpha = call.alpha},
                  call.stream);
  if (y.data != call.y.data) copy_rows(y, nullptr, call.y, plain);
}

}  // namespace garfish::detail::gpu
