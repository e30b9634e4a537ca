// TensorRT-LLM's GemmAllReduce: A times the transpose of B, summed over the ranks of a group.

#include <array>
#include <limits>

#include "common_fields.hpp"
#include "communicators.hpp"
#include "garfish/raw_layout.hpp"
#include "layer_contract.hpp"

namespace garfish::tensorrt {
namespace {

constexpr std::array field_names{Field{"type_a", FieldType::int32},
                                 Field{"type_b", FieldType::int32},
                                 Field{"type_d", FieldType::int32},
                                 Field{"transa", FieldType::int32},
                                 Field{"transb", FieldType::int32},
                                 Field{"alpha", FieldType::f32},
                                 Field{"group", FieldType::int32},
                                 Field{"has_sfa", FieldType::int8},
                                 Field{"has_sfb", FieldType::int8},
                                 Field{"alpha_is_ptr", FieldType::int8},
                                 constant_weights_field,
                                 tuning_seconds_field};

// Positions among the inputs. Only FP4 has scales, and any alpha comes last.
constexpr std::size_t a_input = 0;
constexpr std::size_t b_input = 1;
constexpr std::size_t a_scales_input = 2;
constexpr std::size_t b_scales_input = 3;

constexpr std::size_t peer_pointers_output = 2;
constexpr std::int64_t fp4_group_size = 16;

/// The bytes of a matrix's scales, which are padded to tiles of 128 rows by 4 columns.
std::int64_t swizzled_size(std::int64_t rows, std::int64_t inputs) {
  const auto tiles = [](std::int64_t count, int side) { return count / side + (count % side > 0 ? 1 : 0); };
  return volume(std::array{tiles(rows, 128), tiles(inputs / fp4_group_size, 4), std::int64_t{512}});
}

void check_scales(std::string_view operand, Shape scales, std::int64_t rows, std::int64_t inputs) {
  if (rows == unknown_extent || volume(scales) == unknown_extent) return;
  require(volume(scales) >= swizzled_size(rows, inputs), "the scales of ", operand, " are ", scales,
          ", but their tiles fill ", swizzled_size(rows, inputs), " bytes");
}

DType read_operand_dtype(const Fields& fields) {
  const DType dtype = read_dtype(fields, "type_a", {DType::f16, DType::e4m3, DType::bf16, DType::e2m1});
  return read_dtype(fields, "type_b", {dtype});
}

DType read_result_dtype(const Fields& fields, DType operand_dtype) {
  return bit_width(operand_dtype) == 16 ? read_dtype(fields, "type_d", {operand_dtype})
                                        : read_dtype(fields, "type_d", {DType::f16, DType::bf16});
}

/// Operands that are FP8 or FP4 have their per-tensor scales in alpha.
Scheme scheme_of(DType operand_dtype) {
  if (operand_dtype == DType::e4m3) {
    return {WeightType::fp8, Scheme::whole_row, ZeroKind::symmetric, InputRounding::fp8_static,
            Scheme::all_outputs};
  }
  return Scheme::parse(operand_dtype == DType::e2m1 ? "nvfp4" : name(operand_dtype));
}

class GemmAllReduce final : public LayerContract {
 public:
  GemmAllReduce(const Fields& fields, Device device, bool is_in_engine)
      : operand_dtype_(read_operand_dtype(fields)),
        terms_{.fields = fields,
               .output_dtype = read_result_dtype(fields, operand_dtype_),
               .input_dtypes = {operand_dtype_, operand_dtype_},
               .output_count = 3,
               .packing = read_packing(fields)},
        scheme_(scheme_of(operand_dtype_)),
        group_(make_rank_set(fields.int32s("group"))),
        is_alpha_input_(read_flag(fields, "alpha_is_ptr")),
        alpha_(is_alpha_input_ ? 1 : read_alpha(fields)),
        device_(device),
        is_in_engine_(is_in_engine) {
    require(fields.integer("transa") == 0 && fields.integer("transb") == 1,
            "the fields transa and transb must be 0 and 1");
    require(read_flag(fields, "has_sfa") == is_fp4() && read_flag(fields, "has_sfb") == is_fp4(),
            "the fields has_sfa and has_sfb must be 1 for FP4, and otherwise 0");
    if (is_fp4()) terms_.input_dtypes.resize(b_scales_input + 1, DType::e4m3);
    if (is_alpha_input_) terms_.input_dtypes.push_back(DType::f32);
    if (operand_dtype_ == DType::e4m3) {
      constexpr float one = 1;
      unit_scale_ = Buffer(sizeof(one), device);
      copy(unit_scale_.data(), device, &one, Device::cpu(), sizeof(one));
    }
  }

  [[nodiscard]] Terms terms() const override { return terms_; }

  [[nodiscard]] LayerShape measure(Shapes shapes) const override {
    const Shape a = shapes[a_input];
    const Shape b = shapes[b_input];
    require(a.size() >= 2, "A is ", a, " but must have two dimensions or more");
    require(b.size() == 2 && b[0] > 0 && b[1] > 0, "B is ", b, " but must have two fixed dimensions");
    if (is_fp4()) {
      require(b[1] % fp4_group_size == 0, "K is ", b[1], " but FP4 takes multiples of ", fp4_group_size);
      check_scales("A", shapes[a_scales_input], volume(a.first(a.size() - 1)), b[1]);
      check_scales("B", shapes[b_scales_input], b[0], b[1]);
    }
    if (is_alpha_input_)
      require(volume(shapes.back()) == 1, "alpha is ", shapes.back(), " but must be one value");
    return {b[0], b[1], a.size() - 1};
  }

  /// Applications bind a pointer for each rank there, so it is declared with room for them.
  [[nodiscard]] std::vector<Extent> output_shape(std::size_t output, std::vector<Extent> y) const override {
    if (output != peer_pointers_output) return y;
    return {{std::ssize(group_) * 64 / bit_width(terms_.output_dtype)}};
  }

  [[nodiscard]] LayerSpec spec(std::int64_t outputs, std::int64_t inputs) const override {
    return {scheme_, outputs, inputs, terms_.output_dtype, is_fp4() ? DType::e4m3 : DType::f32};
  }

  [[nodiscard]] std::size_t scratch_size(const LayerSpec& spec) const override {
    return is_fp4() ? static_cast<std::size_t>(spec.outputs * spec.inputs / fp4_group_size) : 0;
  }

  [[nodiscard]] Weights weights(const LayerSpec& spec, const Call& call,
                                std::span<std::byte> scratch) const override {
    Weights weights;
    weights.scheme = scheme_;
    weights.codes = {call.inputs[b_input], operand_dtype_, {spec.outputs, spec.inputs}, device_};
    if (is_fp4()) {
      const Matrix scales(scratch.data(), DType::e4m3, {spec.outputs, spec.inputs / fp4_group_size}, device_);
      const auto size = static_cast<std::size_t>(swizzled_size(spec.outputs, spec.inputs));
      from_swizzled_scales({static_cast<const std::byte*>(call.inputs[b_scales_input]), size}, scales,
                           call.stream);
      weights.scales = scales;
    } else if (!scheme_.is_dense()) {
      weights.scales = {unit_scale_.data(), DType::f32, {1, 1}, device_};
    }
    return weights;
  }

  [[nodiscard]] Runner runner() const override {
    if (!is_in_engine_) return [this](const Product& product) { rehearse(product); };
    return [this, communicator = find_communicator(group_, device_)](const Product& product) mutable {
      if (!communicator) communicator = find_communicator(group_, device_);
      if (!communicator) {
        refuse("no communicator is registered for the group ", group_, " on ", device_.name(),
               "; call garfish_tensorrt_set_communicator");
      }
      communicator->forward(product, options_of(product));
    };
  }

 private:
  [[nodiscard]] bool is_fp4() const { return operand_dtype_ == DType::e2m1; }

  [[nodiscard]] ForwardOptions options_of(const Product& product) const {
    const std::span inputs(product.call.inputs, terms_.input_dtypes.size());
    ForwardOptions options{.alpha = alpha_, .swizzled_scales = is_fp4()};
    if (is_alpha_input_) options.device_alpha = static_cast<const float*>(inputs.back());
    if (is_fp4()) {
      options.input_scales = {
          inputs[a_scales_input], DType::e4m3, {product.x.rows, product.x.columns / fp4_group_size}, device_};
    }
    return options;
  }

  /// While it builds, TensorRT may time the layer with no other rank present. This runs the product alone,
  /// and makes the result NaN so that it cannot be mistaken for the sum.
  void rehearse(const Product& product) const {
    ForwardOptions options = options_of(product);
    options.alpha = std::numeric_limits<float>::quiet_NaN();
    options.device_alpha = nullptr;
    product.forward(options);
  }

  DType operand_dtype_;
  Terms terms_;
  Scheme scheme_;
  RankSet group_;
  bool is_alpha_input_;
  float alpha_;
  Device device_;
  bool is_in_engine_;
  Buffer unit_scale_;  ///< The scale of FP8 weights, which is 1.
};

std::unique_ptr<Plugin> make(const Fields& given, const Fields* built, const Host& host) {
  return make_linear_plugin(std::make_shared<GemmAllReduce>(given, host.device, built != nullptr), built,
                            host);
}

}  // namespace

constinit const PluginKind gemm_all_reduce{"GemmAllReduce", "tensorrt_llm", field_names, make};

}  // namespace garfish::tensorrt
