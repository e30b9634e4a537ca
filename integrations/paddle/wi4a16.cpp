#include <paddle/extension.h>

#ifdef PADDLE_WITH_CUDA
#include <paddle/phi/backends/gpu/gpu_info.h>
#endif

#include <algorithm>
#include <garfish/garfish.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

namespace {

using Shape = std::vector<std::int64_t>;

constexpr int supported_group_size = 128;
constexpr std::int64_t unknown = -1;  ///< A size that a static graph learns only when it runs.

std::int64_t divided(std::int64_t size, std::int64_t divisor) {
  return size == unknown ? unknown : size / divisor;
}

bool may_equal(const Shape& one, const Shape& other) {
  return std::ranges::equal(one, other,
                            [](auto a, auto b) { return a == b || a == unknown || b == unknown; });
}

std::vector<Shape> quantize_shapes(const Shape& w, int group_size) {
  PD_CHECK(group_size == supported_group_size, "group_size is ", group_size, " but must be 128");
  PD_CHECK(w.size() == 2, "w has ", w.size(), " dimensions but must be [K, N]");
  PD_CHECK(w[0] == unknown || w[0] % group_size == 0, "w has K = ", w[0], ", which is no multiple of 128");
  PD_CHECK(w[1] == unknown || w[1] % 2 == 0, "w has N = ", w[1], ", which is odd");
  const Shape groups{divided(w[0], group_size), w[1]};
  return {{divided(w[1], 2), w[0]}, groups, groups};
}

std::vector<Shape> matmul_shapes(const Shape& x, const Shape& quant_weight, const Shape& scales,
                                 const Shape& zeros) {
  PD_CHECK(
      quant_weight.size() == 2 && (quant_weight[1] == unknown || quant_weight[1] % supported_group_size == 0),
      "quant_weight must be [N/2, K], with K a multiple of 128");
  const std::int64_t outputs = quant_weight[0] == unknown ? unknown : 2 * quant_weight[0];
  const Shape groups{divided(quant_weight[1], supported_group_size), outputs};
  PD_CHECK(may_equal(scales, groups) && may_equal(zeros, groups), "scales and zeros must be [", groups[0],
           ", ", groups[1], "]");
  PD_CHECK(!x.empty() && may_equal({x.back()}, {quant_weight[1]}), "x must be [..., ", quant_weight[1], "]");
  Shape y = x;
  y.back() = outputs;
  return {y};
}

void check_float(const char* name, paddle::DataType type) {
  PD_CHECK(type == paddle::DataType::FLOAT16 || type == paddle::DataType::BFLOAT16, name,
           " must be float16 or bfloat16");
}

std::vector<paddle::DataType> quantize_types(const paddle::DataType& w) {
  check_float("w", w);
  return {paddle::DataType::INT8, w, w};
}

std::vector<paddle::DataType> matmul_types(const paddle::DataType& x, const paddle::DataType& quant_weight,
                                           const paddle::DataType& scales, const paddle::DataType& zeros) {
  check_float("x", x);
  check_float("scales", scales);
  PD_CHECK(quant_weight == paddle::DataType::INT8, "quant_weight must be int8");
  PD_CHECK(zeros == scales, "zeros must have the type of scales");
  return {x};
}

garfish::Device device_of(const paddle::Tensor& tensor) {
  PD_CHECK(tensor.is_cpu() || tensor.is_gpu(), "Garfish takes tensors on the CPU or an NVIDIA GPU");
  return tensor.is_cpu() ? garfish::Device::cpu() : garfish::Device::cuda(tensor.place().GetDeviceId());
}

/// Paddle allocates on the current GPU, and gives that one's stream, wherever a tensor is. So this makes the
/// tensor's GPU current while the result lives.
std::shared_ptr<const void> follow([[maybe_unused]] const paddle::Tensor& tensor) {
#ifdef PADDLE_WITH_CUDA
  if (tensor.is_gpu())
    return std::make_shared<phi::backends::gpu::GPUDeviceGuard>(tensor.place().GetDeviceId());
#endif
  return nullptr;
}

garfish::Stream stream_of(const paddle::Tensor& tensor) {
#ifdef PADDLE_WITH_CUDA
  if (tensor.is_gpu()) return tensor.stream();
#endif
  PD_CHECK(!tensor.is_gpu(), "garfish_paddle was built for a Paddle without CUDA; install it again");
  return nullptr;
}

/// A tensor of one of the types checked above. Paddle's constness does not reach its elements.
garfish::Matrix view(const paddle::Tensor& tensor) {
  const garfish::DType dtype = tensor.dtype() == paddle::DataType::INT8      ? garfish::DType::int8
                               : tensor.dtype() == paddle::DataType::FLOAT16 ? garfish::DType::f16
                                                                             : garfish::DType::bf16;
  void* const data = tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.data());
  return {data, dtype, tensor.shape(), device_of(tensor)};
}

std::span<std::byte> bytes_of(const paddle::Tensor& tensor) {
  return {static_cast<std::byte*>(view(tensor).data), static_cast<std::size_t>(tensor.numel())};
}

paddle::Tensor scratch(std::size_t size, const paddle::Tensor& beside) {
  return paddle::empty({static_cast<std::int64_t>(size)}, paddle::DataType::INT8, beside.place());
}

/// Making a layer may block, so each kind is made once, and then pointed at every call's buffer.
garfish::Linear layer_over(const garfish::LayerSpec& spec, std::span<std::byte> packed,
                           garfish::Device device) {
  using Kind = std::tuple<std::int64_t, std::int64_t, garfish::DType, garfish::DType, int>;
  static std::mutex mutex;
  static auto& layers = *new std::map<Kind, garfish::Linear>;  // They must not outlast CUDA at exit.
  const std::scoped_lock lock(mutex);
  const Kind kind(spec.outputs, spec.inputs, spec.activation_dtype, spec.scale_dtype, device.index());
  return layers.try_emplace(kind, spec, packed, device).first->second.with_buffer(packed);
}

std::vector<paddle::Tensor> quantize(const paddle::Tensor& w, int group_size) try {
  const std::vector<Shape> shapes = quantize_shapes(w.shape(), group_size);
  const std::vector<paddle::DataType> types = quantize_types(w.dtype());
  const auto current_device = follow(w);
  std::vector<paddle::Tensor> outputs(shapes.size());
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    outputs[index] = paddle::empty(shapes[index], types[index], w.place());
  }
  garfish::quantize_wi4a16(view(w), view(outputs[0]), view(outputs[1]), view(outputs[2]), stream_of(w));
  return outputs;
} catch (const garfish::Error& error) {
  PD_THROW(error.what());  // Paddle aborts on any exception but its own.
}

std::vector<paddle::Tensor> matmul(const paddle::Tensor& x, const paddle::Tensor& quant_weight,
                                   const paddle::Tensor& scales, const paddle::Tensor& zeros) try {
  const Shape shape = matmul_shapes(x.shape(), quant_weight.shape(), scales.shape(), zeros.shape())[0];
  const paddle::DataType type =
      matmul_types(x.dtype(), quant_weight.dtype(), scales.dtype(), zeros.dtype())[0];
  const garfish::Device device = device_of(x);
  PD_CHECK(device_of(quant_weight) == device, "quant_weight must be on the device of x");
  const auto current_device = follow(x);
  const paddle::Tensor y = paddle::empty(shape, type, x.place());
  if (y.numel() == 0) return {y};

  auto* const stream = stream_of(x);
  const paddle::Tensor rows = scratch(bytes_of(quant_weight).size(), x);
  const garfish::Matrix codes(bytes_of(rows).data(), garfish::DType::int4, {shape.back(), x.shape().back()},
                              device);
  garfish::from_raw_layout(bytes_of(quant_weight), garfish::RawLayout::wi4a16, codes, stream);
  garfish::Weights weights;
  weights.scheme = {.group_size = supported_group_size, .zero_kind = garfish::ZeroKind::offset};
  weights.codes = codes;
  weights.scales = view(scales).transposed();
  weights.zeros = view(zeros).transposed();

  const garfish::Matrix input = view(x);
  const auto spec = garfish::LayerSpec::of(weights, input.dtype);
  const paddle::Tensor packed = scratch(spec.packed_size(), x);
  garfish::pack(weights, input.dtype, bytes_of(packed), device, stream);
  const garfish::Linear layer = layer_over(spec, bytes_of(packed), device);
  const paddle::Tensor workspace = scratch(layer.workspace_size(input.rows), x);
  layer.forward(input, view(y), bytes_of(workspace), stream);
  return {y};
} catch (const garfish::Error& error) {
  PD_THROW(error.what());
}

}  // namespace

PD_BUILD_OP(wi4a16_weight_quantize_cuda)
    .Inputs({"w"})
    .Attrs({"group_size: int"})
    .Outputs({"quant_weight", "scales", "zeros"})
    .SetKernelFn(PD_KERNEL(quantize))
    .SetInferShapeFn(PD_INFER_SHAPE(quantize_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(quantize_types));

PD_BUILD_OP(wi4a16_matmul)
    .Inputs({"x", "quant_weight", "scales", "zeros"})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(matmul))
    .SetInferShapeFn(PD_INFER_SHAPE(matmul_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(matmul_types));
