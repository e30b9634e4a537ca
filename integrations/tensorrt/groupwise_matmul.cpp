// TensorRT-LLM's WeightOnlyGroupwiseQuantMatmul, whose weights come as inputs.

#include <array>

#include "common_fields.hpp"
#include "garfish/raw_layout.hpp"
#include "layer_contract.hpp"

namespace garfish::tensorrt {
namespace {

// The bits of quant_algo.
constexpr int bias_bit = 1;
constexpr int zeros_bit = 2;
constexpr int pre_scale_bit = 4;
constexpr int fp8_bit = 8;
constexpr int int8_bit = 16;

constexpr std::array field_names{type_id_field,
                                 Field{"quant_algo", FieldType::int32},
                                 Field{"group_size", FieldType::int32},
                                 Field{"alpha", FieldType::f32},
                                 Field{"layout", FieldType::text},
                                 constant_weights_field,
                                 tuning_seconds_field};

/// In the order of `RawLayout`.
constexpr std::array<std::string_view, 4> layout_names{"row_major", "plain", "sm80", "sm90"};

/// What TensorRT-LLM's preprocessor writes on such a GPU.
std::string_view native_layout(int capability) {
  if (capability == 90) return "sm90";
  return capability / 10 == 10 ? "plain" : "sm80";
}

void check_vector(std::string_view role, Shape shape, std::int64_t length) {
  require((shape.size() == 1 || (shape.size() == 2 && shape[0] == 1)) && shape.back() == length, role, " is ",
          shape, " but must be [", length, "] or [1, ", length, "]");
}

void check_matrix(std::string_view role, Shape shape, std::int64_t rows, std::int64_t columns) {
  require(shape.size() == 2 && shape[0] == rows && shape[1] == columns, role, " is ", shape, " but must be [",
          rows, ", ", columns, "]");
}

class GroupwiseMatmul final : public LayerContract {
 public:
  GroupwiseMatmul(const Fields& fields, Device device)
      : terms_{.fields = fields,
               .output_dtype = read_dtype(fields, type_id_field.name, {DType::f16, DType::bf16}),
               .packing = read_packing(fields)},
        device_(device),
        algorithm_(fields.integer("quant_algo")),
        layout_(static_cast<RawLayout>(fields.choice("layout", layout_names))) {
    require(algorithm_ >= 0 && algorithm_ < 2 * int8_bit, "the field quant_algo is ", algorithm_,
            " but must be from 0 to 31");
    require(!has(fp8_bit) || !has(int8_bit), "the field quant_algo is ", algorithm_,
            ", but FP8 activations (8) cannot go with int8 weights (16)");
    scheme_ = {has(int8_bit) ? WeightType::int8 : WeightType::int4, fields.integer("group_size"),
               has(zeros_bit) ? ZeroKind::offset : ZeroKind::symmetric,
               has(fp8_bit) ? InputRounding::fp8_static : InputRounding::none};
    static_cast<void>(spec(1, 1).packed_size());  // Which checks the group size.

    if (has(fp8_bit)) {
      alpha_ = read_alpha(fields);
      if (layout_ == RawLayout::sm80) layout_ = RawLayout::sm80_w4a8;
      if (layout_ == RawLayout::sm90) layout_ = RawLayout::sm90_w4a8;
    }
    terms_.raw_layout = layout_;

    std::size_t count = 1;
    if (has(pre_scale_bit)) pre_scale_ = count++;
    codes_ = count++;
    scales_ = count++;
    if (has(zeros_bit)) zeros_ = count++;
    if (has(bias_bit)) bias_ = count++;
    terms_.input_dtypes.assign(count, terms_.output_dtype);
  }

  [[nodiscard]] Terms terms() const override { return terms_; }

  [[nodiscard]] LayerShape measure(Shapes shapes) const override {
    constexpr std::int64_t largest = std::int64_t{1} << 32;
    const Shape codes = shapes[codes_];
    require(shapes[0].size() >= 2, "x is ", shapes[0], " but must have two dimensions or more");
    require(codes.size() == 2 && codes[0] > 0 && codes[1] > 0 && codes[1] < largest, "the weights are ",
            codes, " but must have two fixed dimensions");
    const std::int64_t inputs = codes[0];
    const std::int64_t outputs = codes[1] * bit_width(terms_.output_dtype) / scheme_.weight_bits();
    require(scheme_.group_size == Scheme::whole_row || inputs % scheme_.group_size == 0, "K is ", inputs,
            " but must be a multiple of the group size, ", scheme_.group_size);
    require(inputs % input_multiple() == 0, "K is ", inputs, " but this layout takes multiples of ",
            input_multiple());

    check_matrix("scales", shapes[scales_], scheme_.group_count(inputs), outputs);
    if (has(zeros_bit)) check_matrix("zeros", shapes[zeros_], scheme_.group_count(inputs), outputs);
    if (has(pre_scale_bit)) check_vector("the pre-scale", shapes[pre_scale_], inputs);
    if (has(bias_bit)) check_vector("the bias", shapes[bias_], outputs);
    return {outputs, inputs, shapes[0].size() - 1};
  }

  [[nodiscard]] LayerSpec spec(std::int64_t outputs, std::int64_t inputs) const override {
    return {.scheme = scheme_,
            .outputs = outputs,
            .inputs = inputs,
            .activation_dtype = terms_.output_dtype,
            .scale_dtype = scale_dtype(),
            .has_pre_scale = has(pre_scale_bit),
            .has_bias = has(bias_bit),
            .pre_scale_dtype = has(pre_scale_bit) ? terms_.output_dtype : DType::f32};
  }

  [[nodiscard]] Weights weights(const LayerSpec& spec, const Call& call,
                                std::span<std::byte> /*scratch*/) const override {
    const auto input = [&](std::size_t index, DType dtype, std::int64_t rows, std::int64_t columns) {
      return ConstMatrix(call.inputs[index], dtype, {rows, columns}, device_);
    };
    const std::int64_t groups = scheme_.group_count(spec.inputs);
    Weights weights;
    weights.scheme = scheme_;
    weights.codes = input(codes_, scheme_.dtype(), spec.outputs, spec.inputs);
    weights.scales = input(scales_, scale_dtype(), groups, spec.outputs).transposed();
    if (has(zeros_bit)) weights.zeros = input(zeros_, scale_dtype(), groups, spec.outputs).transposed();
    if (has(pre_scale_bit)) weights.pre_scale = input(pre_scale_, terms_.output_dtype, 1, spec.inputs);
    if (has(bias_bit)) weights.bias = input(bias_, terms_.output_dtype, 1, spec.outputs);
    return weights;
  }

  [[nodiscard]] Runner runner() const override {
    return [this](const Product& product) { product.forward({.alpha = alpha_}); };
  }

 private:
  [[nodiscard]] bool has(int bit) const { return (algorithm_ & bit) != 0; }

  /// Beside FP8 activations, scales and zeros are f16 whatever type they are declared as.
  [[nodiscard]] DType scale_dtype() const { return has(fp8_bit) ? DType::f16 : terms_.output_dtype; }

  /// From docs/raw-layouts.md. Any N that the weights' declared shape can give suits every layout.
  [[nodiscard]] int input_multiple() const {
    switch (layout_) {
      case RawLayout::row_major: return 1;
      case RawLayout::plain: return scheme_.weight_bits() == 4 ? 2 : 1;
      case RawLayout::sm80: return 64;
      case RawLayout::sm80_w4a8: return 128;
      default: return 128 / scheme_.weight_bits();
    }
  }

  Terms terms_;
  Device device_;
  int algorithm_;
  RawLayout layout_;
  Scheme scheme_;
  float alpha_ = 1;
  // Positions among the inputs.
  std::size_t pre_scale_ = 0;
  std::size_t codes_ = 0;
  std::size_t scales_ = 0;
  std::size_t zeros_ = 0;
  std::size_t bias_ = 0;
};

std::unique_ptr<Plugin> make(const Fields& given, const Fields* built, const Host& host) {
  const Fields fields =
      given.has("layout") ? given : given.with(Field::text("layout", native_layout(host.capability)));
  return make_linear_plugin(std::make_shared<GroupwiseMatmul>(fields, host.device), built, host);
}

}  // namespace

constinit const PluginKind groupwise_matmul{"WeightOnlyGroupwiseQuantMatmul", "tensorrt_llm", field_names,
                                            make};

}  // namespace garfish::tensorrt
