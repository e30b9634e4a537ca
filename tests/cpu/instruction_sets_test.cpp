// What the kernels of one instruction set could get wrong without any other test noticing.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "cpu/executor.hpp"
#include "cpu/processor.hpp"
#include "diagnostics/output_check.hpp"
#include "support/layers.hpp"

#ifdef __x86_64__
#include "cpu/amx.hpp"
#endif

namespace garfish::testing {
namespace {

std::vector<LayerSpec> specs_of_every_reader(std::int64_t outputs, std::int64_t inputs) {
  std::vector<LayerSpec> specs = all_schemes(outputs, inputs, {16, 32, 64});
  for (const auto& more : {float_schemes(outputs, inputs), dense_schemes(outputs, inputs)})
    specs.insert(specs.end(), more.begin(), more.end());
  return specs;
}

void expect_kernels_right(const detail::cpu::InstructionSet& instructions, const LayerSpec& spec) {
  constexpr std::int64_t tokens = 19;
  const Weights weights = random_weights(spec);
  const detail::PackedLayout layout(LayerSpec::of(weights, spec.activation_dtype));
  const Buffer packed(layout.size, Device::cpu());
  pack(weights, spec.activation_dtype, packed.bytes(), Device::cpu());
  const Tensor x = Tensor::random(spec.activation_dtype, tokens, spec.inputs, Device::cpu());
  const detail::OutputCheck check(weights, x.view(), 1, every_output);
  for (const detail::cpu::Kernel& kernel : instructions.kernels(layout)) {
    const auto executor = detail::cpu::make_executor(layout, kernel);
    const Buffer scratch = poisoned_buffer(executor->scratch_size(tokens), Device::cpu());
    const Tensor y(spec.activation_dtype, tokens, spec.outputs);
    detail::Product product{};
    product.packed = packed.data();
    product.x = {x.view()};
    product.alpha = 1;
    product.y = y.view();
    product.scratch = scratch.data();
    executor->run(product);
    ASSERT_TRUE(passed(check(y.view()))) << spec.description() << ", " << executor->name();
  }
}

/// A layer has only the portable kernels or the fastest, so AVX2's would go untested wherever there is
/// AVX-512.
TEST(CpuInstructionSets, AreAllWithinTheBound) {
  for (const detail::cpu::InstructionSet& instructions : detail::cpu::instruction_sets()) {
    for (const LayerSpec& spec : specs_of_every_reader(19, 140)) expect_kernels_right(instructions, spec);
  }
}

/// Instructions for bf16 flush subnormal operands and sums to zero.
TEST(CpuInstructionSets, LoseNoMoreToUnderflowThanTheBoundAllows) {
  constexpr std::int64_t inputs = 128;
  const auto with_scale = [](const char* scheme, float level, float scale) {
    return weights_of(Scheme::parse(scheme), 16, inputs, constant(level), constant(scale));
  };
  const Tensor dense(DType::bf16, 16, inputs, constant(0x1p30F));
  // Each row is half the one before, down to the least subnormal.
  const Tensor x(DType::bf16, 32, inputs,
                 [](auto row, auto) { return std::ldexp(0x1.FEp-103F, -static_cast<int>(row)); });
  constexpr float alpha = 0x1p60F;  // It lifts what is lost clear of the rounding of y.
  for (const Weights& weights :
       {with_scale("w4a16", 1, 0x1p-20F), with_scale("w4a16", -8, 0x1.FEp20F), with_scale("w8a16", 1, 1),
        with_scale("fp8a16", 448, 1), with_scale("mxfp4a16", 0.5F, 0x1p-20F),
        with_scale("nvfp4a16", 6, 0x1p-9F), Weights::dense(dense.view())}) {
    const detail::OutputCheck check(weights, x.view(), alpha, every_output);
    for (const Linear& layer : all_tactics(weights, DType::bf16, Device::cpu())) {
      const Tensor y(DType::bf16, 32, 16);
      run(layer, x.view(), y.view(), {.alpha = alpha});
      EXPECT_LE(check(y.view()).worst_error, 1)
          << layer.spec().description() << ", " << layer.tactic(1).name();
    }
  }
}

/// The bound would allow it, but neither 7 nor 6 times this scale is a bf16, and their difference would be
/// lost.
TEST(CpuInstructionSets, DoNotRoundScaledCodes) {
  constexpr float scale = 1 + 0x1p-7F;
  const Weights weights = weights_of({}, 1, 2, [](auto, auto input) { return 7 - input; }, constant(scale));
  expect_every_output(weights, Tensor(DType::bf16, 1, 2, [](auto, auto input) { return 1 - 2 * input; }),
                      scale);
}

TEST(CpuInstructionSets, KeepInfinitiesAndNanToTheirRows) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const std::vector<std::array<float, 2>> rows{
      {infinity, 1}, {1, 2}, {1, -infinity}, {infinity, -infinity}, {std::nanf(""), 1}};
  const Weights weights = weights_of({}, 1, 2, constant(3), constant(1));
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Tensor x(dtype, std::ssize(rows), 2, [&](auto row, auto column) { return rows[row][column]; });
    for (const Linear& layer : all_tactics(weights, dtype, Device::cpu())) {
      EXPECT_TRUE(
          are_identical(outputs_of(layer, x.view()), {infinity, 9, -infinity, std::nanf(""), std::nanf("")}))
          << layer.tactic(1).name();
    }
  }
}

#ifdef __x86_64__
TEST(CpuInstructionSets, LeaveAmxAsTheCallerConfiguredIt) {
  if (!detail::cpu::has_amx()) GTEST_SKIP() << "this processor has no AMX";
  namespace amx = detail::cpu::amx;
  detail::cpu::ThreadState callers{};
  callers[0] = callers[48] = std::byte{1};  // Palette 1, with one register of one row of four bytes.
  callers[16] = std::byte{4};
  amx::restore(callers);
  expect_every_output(weights_of({}, 1, 2, constant(3), constant(1)), Tensor(DType::bf16, 1, 2, constant(1)),
                      6);
  EXPECT_EQ(amx::configure(), callers);
  amx::restore({});
}
#endif

}  // namespace
}  // namespace garfish::testing
