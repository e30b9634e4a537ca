#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "tensorrt/calls.hpp"

namespace garfish::tensorrt::testing {

struct OperandTypes {
  DType operands;
  DType result;
};

inline constexpr std::array<OperandTypes, 6> all_reduce_types{{{DType::f16, DType::f16},
                                                               {DType::bf16, DType::bf16},
                                                               {DType::e4m3, DType::f16},
                                                               {DType::e4m3, DType::bf16},
                                                               {DType::e2m1, DType::f16},
                                                               {DType::e2m1, DType::bf16}}};

/// A or B, encoded from the contract alone. Its values are so short that sums of their products are exact.
struct ShortOperand {
  static constexpr std::int64_t inputs = 96;

  ShortOperand(DType dtype, std::int64_t rows, std::mt19937& random)
      : codes(size_of(dtype, rows * inputs)), scales((rows + 127) / 128 * 1024, 0xFF) {
    constexpr std::array<std::uint8_t, 5> halves_in_fp8{0x00, 0x30, 0x38, 0x3C, 0x40};
    for (std::int64_t index = 0; index < rows * inputs; ++index) {
      const std::int64_t row = index / inputs;
      const std::int64_t group = index % inputs / 16;
      const std::size_t halves = random() % 5;
      const std::size_t sign = random() % 2;
      float value = static_cast<float>(halves) * (sign != 0 ? -0.5F : 0.5F);
      if (dtype == DType::e4m3)
        codes[index] = static_cast<std::uint8_t>(halves_in_fp8.at(halves) | sign << 7);
      if (dtype == DType::e2m1) {
        const std::int64_t scale_halves = 1 + (row + row / 32 + group) % 3;
        codes[index / 2] |= static_cast<std::uint8_t>((halves | sign << 3) << index % 2 * 4);
        scales[(row / 128 * 2 + group / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4] =
            halves_in_fp8.at(scale_halves);
        value *= static_cast<float>(scale_halves) / 2;
      }
      values.push_back(value);
    }
    if (bit_width(dtype) == 16)
      convert({values.data(), DType::f32, {rows, inputs}}, {codes.data(), dtype, {rows, inputs}});
  }

  std::vector<float> values;
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;  ///< Of FP4, with NaN for padding.
};

/// One rank's GemmAllReduce, with its operands.
class AllReduceLayer {
 public:
  static constexpr std::int64_t outputs = 136;
  static constexpr std::int64_t inputs = ShortOperand::inputs;
  static constexpr std::int64_t most_tokens = 130;

  /// Odd ranks give alpha as an input.
  AllReduceLayer(OperandTypes types, Device device, const std::vector<std::int32_t>& group, int rank = 0)
      : node(gemm_all_reduce, types.result, outputs, inputs, device),
        operand_dtype_(types.operands),
        alpha_(1.0F / static_cast<float>(2 << rank)),
        random_(rank),
        a_(types.operands, most_tokens, random_),
        b_(types.operands, outputs, random_),
        a_memory_(on_device(a_.codes)),
        d_memory_(size_of(types.result, most_tokens * outputs), device) {
    const auto is_fp4 = static_cast<std::int8_t>(types.operands == DType::e2m1);
    node.remove("type_id").set("transa", 0).set("transb", 1).set("type_d", type_code(types.result));
    node.set("type_a", type_code(types.operands)).set("type_b", type_code(types.operands));
    node.set({"group", FieldType::int32, group.data(), std::ssize(group)});
    node.set({"has_sfa", FieldType::int8, &is_fp4, 1}).set("has_sfb", is_fp4);
    node.set_real("alpha", rank % 2 == 0 ? alpha_ : 0).set("alpha_is_ptr", rank % 2);
    node.add_input({outputs, inputs}, on_device(b_.codes));
    if (is_fp4 != 0) {
      node.add_input({256, 8}, on_device(a_.scales));
      node.add_input({2048}, on_device(b_.scales));
    }
    if (rank % 2 != 0) node.add_input({1}, copy_to(device, &alpha_, sizeof(alpha_)));
  }

  [[nodiscard]] Matrix a(std::int64_t tokens) const {
    return {a_memory_.data(), operand_dtype_, {tokens, inputs}, node.device};
  }

  [[nodiscard]] Matrix d(std::int64_t tokens) const {
    return {d_memory_.data(), node.dtype, {tokens, outputs}, node.device};
  }

  void bind(Context& context, std::int64_t tokens) const {
    poison(d_memory_);
    poison(context.workspace());
    context.bind(a(tokens), d(tokens));
  }

  [[nodiscard]] std::vector<float> result(Context& context, std::int64_t tokens) const {
    bind(context, tokens);
    context.enqueue();
    return floats_of(d(tokens));
  }

  /// This rank's part of the sum.
  [[nodiscard]] std::vector<float> expected(std::int64_t tokens) const {
    std::vector<float> products(tokens * outputs);
    for (std::int64_t index = 0; index < tokens * outputs; ++index) {
      for (std::int64_t k = 0; k < inputs; ++k)
        products[index] += a_.values[index / outputs * inputs + k] * b_.values[index % outputs * inputs + k];
      products[index] *= alpha_;
    }
    return rounded(products);
  }

  [[nodiscard]] std::vector<float> rounded(const std::vector<float>& values) const {
    std::vector<std::uint16_t> memory(values.size());
    const Matrix narrow(memory.data(), node.dtype, {std::ssize(values)});
    convert({values.data(), DType::f32, {std::ssize(values)}}, narrow);
    return floats_of(narrow);
  }

  Node node;

 private:
  [[nodiscard]] Buffer on_device(const std::vector<std::uint8_t>& bytes) const {
    return copy_to(node.device, bytes.data(), bytes.size());
  }

  DType operand_dtype_;
  float alpha_;
  std::mt19937 random_;
  ShortOperand a_;
  ShortOperand b_;
  Buffer a_memory_;
  Buffer d_memory_;
};

/// Registers a communicator for as long as it lives.
class Registration {
 public:
  Registration(std::vector<std::int32_t> group, const Communicator& communicator)
      : group_(std::move(group)), device_(communicator.device()) {
    set_communicator(group_, &communicator, device_);
  }

  /// Of a rank that is alone.
  Registration(std::int32_t rank, Device device)
      : Registration({rank}, {{}, device, AllReduceLayer::most_tokens, AllReduceLayer::outputs}) {}

  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() { set_communicator(group_, nullptr, device_); }

 private:
  std::vector<std::int32_t> group_;
  Device device_;
};

}  // namespace garfish::tensorrt::testing
