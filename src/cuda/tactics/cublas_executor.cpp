#include "cuda/tactics/cublas_executor.hpp"

#include "backend/aligned_rows.hpp"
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

}  // namespace

bool CublasExecutor::can_run(const GpuProperties& gpu, const PackedLayout& layout) {
  // Only on Hopper does it take scales for rows and blocks.
  return layout.spec.scheme.is_dense() || (gpu.is_hopper() && layout.spec.outputs % tile_channels == 0 &&
                                           scaling_of(layout.spec) != Scaling::none);
}

CublasExecutor::CublasExecutor(const GpuProperties& gpu, const PackedLayout& layout,
                               std::size_t cublas_workspace_size)
    : gpu_(gpu),
      handle_(cublas_handle(gpu)),
      layout_(layout),
      cublas_workspace_size_(cublas_workspace_size),
      scaling_(scaling_of(layout.spec)),
      choices_(CublasChoices::of(handle_, shape(1))),
      f32_choices_(CublasChoices::of(handle_, shape(1, DType::f32))) {}

void CublasExecutor::search(std::int64_t tokens, Contest& contest) const {
  const CublasSettings settings(handle_, shape(tokens));
  const auto time = [&](const Setting& setting) {
    std::unique_ptr<const Executor> executor = with_algorithm(tokens, setting);
    return executor ? contest.enter(std::move(executor)) : std::nullopt;
  };
  explore(settings.space(), settings.suggestions(), time, [&] { return contest.is_open(); });
}

std::unique_ptr<const Executor> CublasExecutor::restore(std::int64_t tokens, const std::string& name) const {
  const std::optional<Setting> setting = parse_cublas_setting(name);
  return setting ? with_algorithm(tokens, *setting) : nullptr;
}

std::unique_ptr<const Executor> CublasExecutor::with_algorithm(std::int64_t tokens,
                                                               const Setting& setting) const {
  const std::optional<cublasLtMatmulAlgo_t> algorithm = CublasSettings(handle_, shape(tokens)).build(setting);
  if (!algorithm) return nullptr;
  auto executor = std::make_unique<CublasExecutor>(gpu_, layout_, cublas_workspace_size_);
  executor->name_ = describe_cublas_setting(setting);
  executor->algorithm_ = algorithm;
  return executor;
}

DenseShape CublasExecutor::shape(std::int64_t tokens, DType output_dtype) const {
  const LayerSpec& spec = layout_.spec;
  const bool is_dense = spec.scheme.is_dense();
  const DType input_dtype = spec.scheme.dtype();
  const std::int64_t inputs = is_dense ? spec.inputs : round_up(layout_.positions(), position_multiple);
  return {.input_dtype = input_dtype,
          .output_dtype = output_dtype,
          .allows_tf32 = spec.scheme.weight_type == WeightType::tf32,
          // For outputs in f32 it would want a bias of another type.
          .has_bias = spec.has_bias && output_dtype == spec.activation_dtype,
          .scaling = scaling_,
          .tokens = scaling_ == Scaling::blocks ? round_up(tokens, group_token_multiple) : tokens,
          .outputs = spec.outputs,
          .inputs = inputs,
          .x_stride = aligned_stride(input_dtype, inputs),
          .weights_stride = layout_.padded_inputs(),
          .y_stride = aligned_stride(output_dtype, spec.outputs),
          .workspace_size = cublas_workspace_size_};
}

double CublasExecutor::estimated_us(std::int64_t tokens) const {
  return CostModel{layout_, gpu_}.cublas_us(tokens);
}

ProductTraits CublasExecutor::traits() const {
  const InputForm scaled{.encoding = Encoding::fp8, .needs_token_scales = scaling_ == Scaling::rows};
  return {.input = scaling_ == Scaling::none ? InputForm() : scaled,
          .finishes = false,
          .token_multiple = scaling_ == Scaling::blocks ? group_token_multiple : 1};
}

void CublasExecutor::run(const Product& product) const {
  const DeviceScope scope(gpu_.index);
  const ProductInput& x = product.x;
  const Matrix& y = product.y;
  DenseShape dense = shape(y.rows, y.dtype);
  dense.has_device_alpha = product.device_alpha != nullptr;
  dense.x_stride = x.rows.row_stride;
  if (y.rows > 1) dense.y_stride = y.row_stride;
  // NVIDIA's defect CUB-10409: on Blackwell, cuBLASLt reads alpha before it waits for the kernel ahead of it.
  // It cannot overlap a memset, so one that touches a byte of y makes it start later.
  if (product.device_alpha != nullptr && gpu_.capability >= 100)
    check(cudaMemsetAsync(y.data, 0, 1, product.stream), "fill memory");

  CublasProduct matmul(handle_, dense);
  const bool is_widened = y.dtype != layout_.spec.activation_dtype;
  const bool has_own_algorithm = algorithm_ && !is_widened && matmul.accepts(*algorithm_);
  matmul.enqueue(has_own_algorithm ? *algorithm_ : (is_widened ? f32_choices_ : choices_).best_for(matmul),
                 {.x = x.rows.data,
                  .weights = product.packed,
                  .bias = product.packed + layout_.cublas_bias_offset,
                  .y = y.data,
                  .workspace = product.scratch,
                  .alpha = product.alpha,
                  .device_alpha = product.device_alpha,
                  .device_zero = &layout_.constants(product.packed)->zero,
                  .weight_scales = product.packed + layout_.cublas_scales_offset,
                  .x_scales = scaling_ == Scaling::blocks ? x.group_scales : x.token_scales},
                 product.stream);
}

}  // namespace garfish::detail::gpu
