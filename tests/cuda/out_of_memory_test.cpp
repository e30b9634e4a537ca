// Whichever allocation on the GPU fails, the caller gets an error that says so, and nothing leaks.
//
// The linker sends the library's calls of `cudaMalloc` and `cudaFree` here. So the tests count this process's
// memory alone, and need not fill a GPU that others may be using.

#include <atomic>
#include <functional>

#include "cuda/runtime.hpp"
#include "garfish/quantize.hpp"
#include "garfish/shard.hpp"
#include "parallel/ranks.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace {

constexpr std::size_t more_than_any_gpu = std::size_t{1} << 50;

std::atomic<std::int64_t> live_allocations = 0;
/// The allocation that finds this at 0 fails.
std::atomic<std::int64_t> allocations_until_failure = -1;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

cudaError_t __real_cudaMalloc(void** memory, std::size_t size);
cudaError_t __real_cudaFree(void* memory);

cudaError_t __wrap_cudaMalloc(void** memory, std::size_t size) {
  const cudaError_t status =
      __real_cudaMalloc(memory, allocations_until_failure-- == 0 ? more_than_any_gpu : size);
  if (status == cudaSuccess) ++live_allocations;
  return status;
}

cudaError_t __wrap_cudaFree(void* memory) {
  const cudaError_t status = __real_cudaFree(memory);
  if (status == cudaSuccess && memory != nullptr) --live_allocations;
  return status;
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace garfish::testing {
namespace {

const Device gpu = Device::cuda();

/// Runs `work` with its first allocation failing, then its second, and so on until it has all it wants.
void expect_each_failure_to_be_clean(const std::function<void()>& work) {
  const std::int64_t live_before = live_allocations;
  for (std::int64_t failing = 0;; ++failing) {
    allocations_until_failure = failing;
    std::optional<Error> error;
    try {
      work();
    } catch (const Error& thrown) {
      error = thrown;
    }
    const bool has_failed = allocations_until_failure.exchange(-1) < 0;
    SCOPED_TRACE(::testing::Message()
                 << "allocation " << failing << ": " << (error ? error->what() : "no error"));
    ASSERT_EQ(error.has_value(), has_failed);
    ASSERT_EQ(live_allocations, live_before);
    ASSERT_EQ(cudaGetLastError(), cudaSuccess);
    if (!has_failed) {
      EXPECT_GT(failing, 0) << "the work allocates nothing";
      return;
    }
    ASSERT_EQ(error->code(), ErrorCode::out_of_memory);
    ASSERT_THAT(error->what(), ::testing::HasSubstr("bytes on cuda:"));
  }
}

class GpuOutOfMemory : public GpuTest {
 protected:
  void TearDown() override { allocations_until_failure = -1; }

  static Weights weights_with_every_part() {
    return random_weights({.scheme = {WeightType::int4, 32, ZeroKind::point, InputRounding::fp8_per_token},
                           .outputs = 48,
                           .inputs = 256,
                           .has_pre_scale = true,
                           .has_bias = true,
                           .has_channel_scale = true,
                           .order_length = 288});
  }
};

TEST_F(GpuOutOfMemory, ABufferLargerThanTheGpuIsRefused) {
  EXPECT_THAT([] { return Buffer(more_than_any_gpu, gpu); },
              refuses(ErrorCode::out_of_memory, "1125899906842624 bytes on cuda:0"));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_F(GpuOutOfMemory, MakingVerifyingAndUnpackingALayer) {
  const Weights weights = weights_with_every_part();
  expect_each_failure_to_be_clean([&] {
    const Linear layer(weights, DType::bf16, gpu);
    EXPECT_TRUE(passed(verify(layer, layer.weights(), 5)));
  });
}

TEST_F(GpuOutOfMemory, Quantizing) {
  const Tensor dense = Tensor::random(DType::bf16, 48, 256, gpu);
  expect_each_failure_to_be_clean([&] {
    for (const Scheme& scheme : {Scheme{.zero_kind = ZeroKind::point}, Scheme::parse("nvfp4")})
      quantize(dense.view(), scheme, QuantizeMethod::search);
  });
}

TEST_F(GpuOutOfMemory, CuttingAndFusing) {
  const Weights weights = weights_with_every_part().to(gpu);
  expect_each_failure_to_be_clean([&] {
    const Weights part = slice(weights, Axis::inputs, 7, 200);
    fuse(std::array{part, part});
  });
}

TEST_F(GpuOutOfMemory, Benchmarking) {
  const Weights weights = random_weights({{}, 2048, 4096}).to(gpu);
  expect_each_failure_to_be_clean(
      [&] { benchmark(weights, DType::bf16, gpu, 1, {}, {.plain = false, .cublas = false}); });
}

TEST_F(GpuOutOfMemory, ConnectingRanks) {
  expect_each_failure_to_be_clean(
      [] { on_ranks(gpu, 2, [](const Rank& rank) { static_cast<void>(rank.connect(8, 64)); }); });
}

}  // namespace
}  // namespace garfish::testing
