#include <algorithm>
#include <functional>

#include "garfish/linear.hpp"
#include "weights/dense_sample.hpp"

// What the CPU promises beyond what every device does.

namespace garfish::testing {
namespace {

std::string product(const Linear& layer, const ConstMatrix& x) {
  const DenseSample y(x.dtype, x.rows, layer.spec().outputs);
  const Buffer workspace(layer.workspace_size(x.rows), Device::cpu());
  std::ranges::fill(workspace.bytes(), std::byte{0xFF});
  layer.forward(x, y.matrix(), workspace.bytes());
  return bytes_of(y.matrix());
}

void for_each_kernel(const Weights& weights, DType dtype, const std::function<void(const Linear&)>& check) {
  for (const bool portable : {false, true}) {
    const Linear layer(weights, dtype, Device::cpu(), {.portable = portable});
    for (const Tactic& tactic : layer.tactics(1)) {
      SCOPED_TRACE(tactic.name() + ", " + describe(weights.scheme, dtype));
      check(layer.with_tactic(tactic));
    }
  }
}

TEST(CpuKernels, GiveBackEachWeightForAOneHotInput) {
  constexpr int outputs = 19;
  constexpr int inputs = 140;
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const DenseSample identity(dtype, inputs, inputs, Arrangement::rows, 0);
    for (int input = 0; input < inputs; ++input) identity.set(input, input, 1);
    for (const Scheme& scheme : every_scheme()) {
      const Weights weights =
          quantize(DenseSample(dtype, outputs, inputs).matrix(), scheme, unclipped_method(scheme));
      const DenseSample expected(dtype, inputs, outputs);
      dequantize(weights, expected.matrix().transposed());
      for_each_kernel(weights, dtype, [&](const Linear& layer) {
        EXPECT_TRUE(product(layer, identity.matrix()) == bytes_of(expected.matrix()));
      });
    }
  }
}

TEST(CpuKernels, GiveTheSameBitsOnAnyNumberOfThreads) {
  const Weights weights = quantize(DenseSample(DType::bf16, 500, 700).matrix(), {}, QuantizeMethod::absmax);
  const DenseSample x(DType::bf16, 13, 700);
  for_each_kernel(weights, DType::bf16, [&](const Linear& layer) {
    set_cpu_threads(1);
    const std::string alone = product(layer, x.matrix());
    for (const int threads : {2, 7, 0}) {
      set_cpu_threads(threads);
      EXPECT_TRUE(product(layer, x.matrix()) == alone) << threads << " threads";
    }
  });
}

TEST(CpuKernels, GiveARowTheSameBitsWhereverItIsInABatch) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Weights weights = quantize(DenseSample(dtype, 40, 300).matrix(), {}, QuantizeMethod::absmax);
    const DenseSample x(dtype, 1, 300);
    ConstMatrix repeated = x.matrix().with_row_stride(0);
    repeated.rows = 203;  // Two slabs of the widest kernel, and part of a third.
    for_each_kernel(weights, dtype, [&](const Linear& layer) {
      const std::string alone = product(layer, x.matrix());
      std::string expected;
      for (int row = 0; row < repeated.rows; ++row) expected += alone;
      EXPECT_TRUE(product(layer, repeated) == expected);
    });
  }
}

TEST(CpuKernels, NeedNoMoreWorkspaceForAnyBatchThanForOneSlab) {
  const Linear layer(quantize(DenseSample(DType::f16, 1, 256).matrix(), {}, QuantizeMethod::absmax),
                     DType::f16, Device::cpu());
  EXPECT_LE(layer.workspace_size(1 << 30), 96 * 256 * (sizeof(float) + 2) + 255);
}

}  // namespace
}  // namespace garfish::testing
