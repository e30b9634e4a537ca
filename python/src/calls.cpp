#include "calls.hpp"

#include <array>
#include <bit>
#include <forward_list>

#include "garfish/norm.hpp"
#include "garfish/router.hpp"

namespace garfish::python {
namespace {

/// An x of bytes is rounded already, as the scheme says.
ConstMatrix input_of(const Borrowed& x, const LayerSpec& spec) {
  const InputRounding rounding = spec.scheme.input_rounding;
  if (x.matrix().dtype != DType::uint8 || rounding == InputRounding::none) return x.matrix();
  ConstMatrix rounded =
      viewed_as(x.matrix(), rounding == InputRounding::nvfp4 ? DType::e2m1 : DType::e4m3, "x");
  if (rounded.dtype == DType::e2m1 && rounded.columns == spec.inputs + 1) rounded.columns = spec.inputs;
  return rounded;
}

/// Scalars of array libraries count, by their empty shape.
bool is_number(nb::handle object) {
  if (nb::isinstance<nb::float_>(object)) return true;
  return PyNumber_Check(object.ptr()) != 0 && nb::len(nb::getattr(object, "shape", nb::tuple())) == 0;
}

/// Borrows a call's optional arrays, and keeps them until the call is over.
class Operands {
 public:
  explicit Operands(Stream stream) : stream_(stream) {}

  const Borrowed& borrow(const char* argument, nb::handle object, Access access = Access::read) {
    return arrays_.emplace_front(argument, object, access, stream_);
  }

  Matrix matrix(const char* argument, const OptionalArray& object, Access access = Access::read) {
    return object ? borrow(argument, *object, access).matrix() : Matrix();
  }

  /// An array of one dimension serves every row.
  ConstMatrix residual(const OptionalArray& object, std::int64_t rows) {
    if (!object) return {};
    const Borrowed& array = borrow("residual", *object);
    if (array.shape().size() > 1) return array.matrix();
    ConstMatrix repeated = array.matrix().with_row_stride(0);
    repeated.rows = rows;
    return repeated;
  }

  RmsNorm norm(const Norm* norm) {
    if (norm == nullptr) return {};
    const Matrix& weight = borrow("the weight of a norm", norm->weight).matrix();
    if (weight.data == nullptr) refuse("the weight of a norm is empty");
    return {weight, norm->epsilon, norm->weight_offset};
  }

  void set_alpha(ForwardOptions& options, const Alpha& alpha, Device device) {
    if (is_number(alpha)) {
      options.alpha = nb::cast<float>(alpha);
      return;
    }
    const Matrix& matrix = borrow("alpha", alpha).matrix();
    if (matrix.dtype != DType::f32 || matrix.rows * matrix.columns != 1 || matrix.device != device)
      refuse("alpha must be a number, or [1] of f32 on " + device.name());
    options.device_alpha = static_cast<const float*>(matrix.data);
  }

 private:
  Stream stream_;
  std::forward_list<Borrowed> arrays_;
};

nb::object normalize(const ArrayLike& x, const Norm& norm, const OptionalArray& out,
                     const OptionalArray& residual, const OptionalArray& sum, std::uintptr_t stream_handle) {
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  Operands operands(stream);
  const Borrowed& input = operands.borrow("x", x);
  const Matrix& rows = input.matrix();
  const RmsNorm borrowed_norm = operands.norm(&norm);
  const ConstMatrix terms = operands.residual(residual, rows.rows);
  const Matrix sums = operands.matrix("sum", sum, Access::write);
  const Output output("out", out, rows.dtype, input.shape_with(rows.columns), rows.device, stream);
  {
    const nb::gil_scoped_release unlocked;
    rms_norm(rows, borrowed_norm, output.matrix(), stream, terms, sums);
    if (!out) synchronize(rows.device, stream);
  }
  return output.to_python();
}

nb::object route(const ArrayLike& logits, std::int32_t top_k, const std::string& scoring, bool renormalize,
                 float scale, const OptionalArray& choice_bias, const OptionalArray& ids,
                 const OptionalArray& weights, std::uintptr_t stream_handle) {
  static constexpr auto scorings = std::to_array<std::string_view>({"softmax", "sigmoid"});
  if (top_k < 1 || top_k > max_top_k)
    refuse("top_k is " + std::to_string(top_k) + " but must be from 1 to " + std::to_string(max_top_k));
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  Operands operands(stream);
  const Borrowed& input = operands.borrow("logits", logits);
  const Device device = input.matrix().device;
  const RouterOptions options{.scoring = static_cast<Scoring>(choose("scoring", scoring, scorings)),
                              .renormalize = renormalize,
                              .scale = scale,
                              .choice_bias = operands.matrix("choice_bias", choice_bias)};
  if (choice_bias && options.choice_bias.data == nullptr) refuse("choice_bias is empty");
  const Shape shape = input.shape_with(top_k);
  const Output chosen("ids", ids, DType::int32, shape, device, stream);
  const Output scores("weights", weights, DType::f32, shape, device, stream);
  {
    const nb::gil_scoped_release unlocked;
    choose_experts(input.matrix(), chosen.matrix(), scores.matrix(), options, stream);
    if (!ids || !weights) synchronize(device, stream);
  }
  return nb::make_tuple(chosen.to_python(), scores.to_python());
}

/// Calls `forward` without the GIL, and waits for it if the result or the workspace is not the caller's.
/// `inputs` are those before y: x, and any routing.
template <class Layer, class Options, class... Inputs>
nb::object run(const Communicator* communicator, const Layer& layer, const Output& output,
               const OptionalArray& workspace, Stream stream, const Options& options,
               const Inputs&... inputs) {
  const Device device = layer.device();
  std::optional<Borrowed> given;
  if (workspace) given.emplace("workspace", *workspace, Access::write, stream);
  {
    const nb::gil_scoped_release unlocked;
    const Matrix y = output.matrix();
    const Buffer own = given ? Buffer() : Buffer(layer.workspace_size(y.rows), device);
    const std::span<std::byte> scratch = given ? given->bytes_on(device) : own.bytes();
    const bool waits = !output.is_given() || !given;
    if (communicator != nullptr) {
      communicator->forward(layer, inputs..., y, scratch, stream, options);
      if (waits) communicator->wait(stream);
    } else {
      layer.forward(inputs..., y, scratch, stream, options);
      if (waits) synchronize(device, stream);
    }
  }
  return output.to_python();
}

}  // namespace

nb::object multiply(const Communicator* communicator, const Held<Linear>& held, const ArrayLike& x,
                    const OptionalArray& out, const OptionalArray& workspace, std::uintptr_t stream_handle,
                    const Alpha& alpha, const OptionalArray& input_scales, bool swizzled_scales,
                    const Norm* norm, const OptionalArray& input_residual, const OptionalArray& input_sum,
                    const std::string& activation, bool ungated, const OptionalArray& residual,
                    const Norm* next_norm, const OptionalArray& normed,
                    const std::optional<std::string>& out_dtype) {
  const LayerSpec& spec = held.layer.spec();
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed borrowed("x", x, Access::read, stream);
  const ConstMatrix input = input_of(borrowed, spec);
  Operands operands(stream);
  ForwardOptions options{.input_scales = operands.matrix("input_scales", input_scales),
                         .swizzled_scales = swizzled_scales,
                         .norm = operands.norm(norm),
                         .input_residual = operands.matrix("input_residual", input_residual),
                         .input_sum = operands.matrix("input_sum", input_sum, Access::write),
                         .activation = activation_of(activation),
                         .ungated = ungated,
                         .residual = operands.residual(residual, input.rows),
                         .next_norm = operands.norm(next_norm),
                         .normed = operands.matrix("normed", normed, Access::write)};
  operands.set_alpha(options, alpha, held.layer.device());
  if (options.input_scales.dtype == DType::uint8) options.input_scales.dtype = DType::e4m3;

  const Output output("out", out, out_dtype ? float_dtype(*out_dtype) : spec.activation_dtype,
                      borrowed.shape_with(ungated ? spec.outputs : spec.y_columns()), input.device, stream);
  return run(communicator, held.layer, output, workspace, stream, options, input);
}

nb::object mix(const Communicator* communicator, const Held<Experts>& held, const ArrayLike& x,
               const ArrayLike& ids, const ArrayLike& weights, const OptionalArray& out,
               const OptionalArray& workspace, std::uintptr_t stream_handle, const OptionalArray& residual,
               const Norm* next_norm, const OptionalArray& normed,
               const std::optional<std::string>& out_dtype) {
  const ExpertsSpec& spec = held.layer.spec();
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed input("x", x, Access::read, stream);
  const Borrowed chosen("ids", ids, Access::read, stream);
  const Borrowed scores("weights", weights, Access::read, stream);
  Operands operands(stream);
  const ExpertsForwardOptions options{.residual = operands.residual(residual, input.matrix().rows),
                                      .next_norm = operands.norm(next_norm),
                                      .normed = operands.matrix("normed", normed, Access::write)};
  const Output output("out", out, out_dtype ? float_dtype(*out_dtype) : spec.up.activation_dtype,
                      input.shape_with(spec.hidden_size()), input.matrix().device, stream);
  return run(communicator, held.layer, output, workspace, stream, options, input.matrix(),
             Routing{chosen.matrix(), scores.matrix()});
}

void bind_norm(nb::module_& module) {
  nb::class_<Norm>(module, "RmsNorm",
                   "x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset), for each row.")
      .def(nb::init<ArrayLike, float, float>(), "weight"_a, "epsilon"_a = RmsNorm().epsilon, nb::kw_only(),
           "weight_offset"_a = 0.0F,
           "`weight` is [K] of floats, and is read by each call. Gemma's offset is 1.")
      .def_ro_static("max_columns", &max_norm_columns, "The longest row that can be normalized.")
      .def_ro("weight", &Norm::weight, "As it was given.")
      .def_ro("epsilon", &Norm::epsilon, "Added to the mean of the squares.")
      .def_ro("weight_offset", &Norm::weight_offset, "Added to the weight, in f32.");
  module.def(
      "rms_norm", &normalize, "x"_a, "norm"_a, nb::kw_only(), "out"_a = nb::none(), "residual"_a = nb::none(),
      "sum"_a = nb::none(), "stream"_a = 0,
      nb::sig("def rms_norm(x: garfish._protocols.SupportsDLPack, norm: RmsNorm, *, " GARFISH_OPTIONAL_ARRAY(
          "out") GARFISH_OPTIONAL_ARRAY("residual")
                  GARFISH_OPTIONAL_ARRAY("sum") "stream: int = 0) -> typing.Any"),
      "The norm of x, as a layer's `norm` makes it. With a `residual`, `sum` gets x + residual and that is\n"
      "normalized. Given `out`, a call to a GPU only enqueues work; otherwise it allocates and waits.");
}

void bind_router(nb::module_& module) {
  module.def(
      "choose_experts", &route, "logits"_a, "top_k"_a, nb::kw_only(), "scoring"_a = "softmax",
      "renormalize"_a = false, "scale"_a = 1.0F, "choice_bias"_a = nb::none(), "ids"_a = nb::none(),
      "weights"_a = nb::none(), "stream"_a = 0,
      // clang-format off
      nb::sig("def choose_experts(logits: garfish._protocols.SupportsDLPack, top_k: int, *, "
              "scoring: str = 'softmax', renormalize: bool = False, scale: float = 1.0, "
              GARFISH_OPTIONAL_ARRAY("choice_bias") GARFISH_OPTIONAL_ARRAY("ids")
              GARFISH_OPTIONAL_ARRAY("weights") "stream: int = 0) -> tuple[typing.Any, typing.Any]"),
      // clang-format on
      "For `logits` [...,E], the ids of the `top_k` highest scores as int32, the highest first, and those\n"
      "scores as weights of f32. `scoring` is softmax or sigmoid. `choice_bias` [E] is added for the choice\n"
      "alone. `renormalize` divides a token's weights by their sum, and `scale` multiplies them last. Given\n"
      "both `ids` and `weights` to fill, a call to a GPU only enqueues work; otherwise it allocates and "
      "waits.");
}

}  // namespace garfish::python
