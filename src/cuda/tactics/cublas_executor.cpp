#include "cuda/tactics/cublas_executor.hpp"

#include "cuda/cublas/library.hpp"
#include "cuda/cublas/settings.hpp"
#include "cuda/tactics/cost_model.hpp"

namespace garfish::detail::gpu {
namespace {

static_assert(group_token_multiple == block_scaling_token_multiple);

Scaling scaling_of(const LayerSpec& spec) {
  const Scheme& scheme = spec.scheme;
  const InputRounding rounding = scheme.input_rounding;
  if (scheme.weight_type != WeightType::fp8 || rounding == InputRounding::none) return Scaling::none;
  if (has_fp8_groups(rounding)) {
    const bool has_blocks = scheme.group_size == tile_inputs && scheme.group_outputs == tile_inputs;
    return has_blocks && !spec.has_channel_scale ? Scaling::blocks : Scaling::none;
  }
  if (scheme.group_size != Scheme::whole_row) return Scaling::none;
  const bool has_one_scale = scheme.group_outputs == Scheme::all_outputs && !spec.has_channel_scale;
  return has_one_scale && rounding == InputRounding::fp8_static ? Scaling::tensor : Scaling::rows;
}

InputForm input_form(Scaling scaling) {
  if (scaling == Scaling::none) return {};
  return {.type = StagedType::fp8, .needs_token_scales = scaling == Scaling::rows};
}

}  // namespace

bool CublasExecutor::can_run(const GpuProperties& gpu, const PackedLayout& layout) {
  // Only on Hopper does it take scales for rows and blocks.
  return layout.spec.scheme.is_dense() || (gpu.capability == 90 && layout.spec.outputs % tile_channels == 0 &&
                                           scaling_of(layout.spec) != Scaling::none);
}

CublasExecutor::CublasExecutor(const GpuProperties& gpu, const PackedLayout& layout,
                               std::size_t cublas_workspace_size)
    : gpu_(gpu),
      handle_(cublas_handle(gpu)),
      layout_(layout),
      cublas_workspace_size_(cublas_workspace_size),
      scaling_(scaling_of(layout.spec)),
      input_stage_(gpu, layout, input_form(scaling_)),
      choices_(CublasChoices::of(handle_, shape(1))) {}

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
  const bool is_dense = spec.scheme.is_dense();
  const DType input_dtype = spec.scheme.dtype();
  const std::int64_t inputs = is_dense ? spec.inputs : round_up(layout_.positions(), staged_multiple);
  return {.input_dtype = input_dtype,
          .output_dtype = spec.activation_dtype,
          .allows_tf32 = spec.scheme.weight_type == WeightType::tf32,
          .has_bias = spec.has_bias,
          .scaling = scaling_,
          .tokens = scaling_ == Scaling::blocks ? round_up(tokens, group_token_multiple) : tokens,
          .outputs = spec.outputs,
          .inputs = inputs,
          .x_stride = aligned_stride(input_dtype, inputs),
          .weights_stride = layout_.padded_inputs(),
          .y_stride = aligned_stride(spec.activation_dtype, spec.outputs),
          .workspace_size = cublas_workspace_size_};
}

double CublasExecutor::estimated_us(std::int64_t tokens) const {
  return estimate_cublas_us(layout_, gpu_, tokens);
}

std::size_t CublasExecutor::output_copy_size(std::int64_t tokens) const {
  return aligned_copy_size(layout_.spec.activation_dtype, shape(tokens).tokens, layout_.spec.outputs);
}

bool CublasExecutor::copies_output(const ConstMatrix& y) const {
  return !has_aligned_rows(y) || shape(y.rows).tokens != y.rows;
}

std::size_t CublasExecutor::workspace_size(std::int64_t tokens) const {
  return input_stage_.workspace_size(tokens) + output_copy_size(tokens) + cublas_workspace_size_;
}

std::size_t CublasExecutor::workspace_used(const ConstMatrix& x, const ConstMatrix& y) const {
  return input_stage_.workspace_used(x) + (copies_output(y) ? output_copy_size(y.rows) : 0) +
         cublas_workspace_size_;
}

void CublasExecutor::run(const Call& call) const {
  const DeviceScope scope(gpu_.index);
  Call plain = call;
  plain.dependent_launch = false;
  const StagedInput input = input_stage_.prepare(plain);
  std::byte* workspace = call.workspace + input_stage_.workspace_used(call.x);
  Matrix y = call.y;
  if (copies_output(y)) {
    y = aligned_copy_at(workspace, y);
    workspace += output_copy_size(y.rows);
  }

  DenseShape product_shape = shape(y.rows);
  product_shape.has_device_alpha = call.device_alpha != nullptr;
  product_shape.x_stride = input.x.row_stride;
  if (y.rows > 1) product_shape.y_stride = y.row_stride;
  // NVIDIA's defect CUB-10409: on Blackwell, cuBLASLt reads alpha before it waits for the kernel ahead of it.
  // It cannot overlap a memset, so one that touches a byte of y makes it start later.
  if (call.device_alpha != nullptr && gpu_.capability >= 100)
    check(cudaMemsetAsync(y.data, 0, 1, call.stream), "fill memory");
  CublasProduct product(handle_, product_shape);
  product.enqueue(algorithm_ && product.accepts(*algorithm_) ? *algorithm_ : choices_.best_for(product),
                  {.x = input.x.data,
                   .weights = call.packed,
                   .bias = call.packed + layout_.cublas_bias_offset,
                   .y = y.data,
                   .workspace = workspace,
                   .alpha = call.alpha,
                   .device_alpha = call.device_alpha,
                   .device_zero = &layout_.constants(call.packed)->zero,
                   .weight_scales = call.packed + layout_.cublas_scales_offset,
                   .x_scales = scaling_ == Scaling::blocks ? input.group_scales : input.token_scales},
                  call.stream);
  if (y.data != call.y.data) copy_rows(y, nullptr, call.y, call.stream);
}

}  // namespace garfish::detail::gpu
