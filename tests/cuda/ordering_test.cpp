// Calls keep stream order and their bits, in graphs, in chains and beside other work.

#include <array>
#include <future>
#include <thread>
#include <utility>

#include "cuda/partition.hpp"
#include "diagnostics/trial.hpp"
#include "streams.hpp"
#include "support/allocations.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using detail::gpu::make_stream;
using detail::gpu::OwnedStream;

const Device gpu = Device::cuda();

class GpuOrdering : public GpuTest {};

/// Runs a layer many times over beside other traffic, each time into an output of its own.
void expect_equal_replays(const Linear& layer, const Tensor& x, const detail::OutputCheck& check, int replays,
                          const MemoryLoad& load) {
  const std::int64_t tokens = x.view().rows;
  const OwnedStream stream = make_stream();
  const Tensor outputs(x.view().dtype, replays * tokens, layer.spec().outputs, gpu);
  const Buffer workspace = poisoned_buffer(layer.workspace_size(tokens), gpu);
  for (int replay = 0; replay < replays; ++replay) {
    if (replay % 25 == 0) load.add();
    layer.forward(x.view(), row_block(outputs, replay, tokens), workspace.bytes(), stream.get());
  }
  synchronize(gpu, stream.get());
  EXPECT_TRUE(passed(check(row_block(outputs, 0, tokens))))
      << layer.spec().description() << ", " << layer.tactic(tokens).name();
  EXPECT_TRUE(repeats(outputs.buffer(), replays))
      << layer.spec().description() << ", " << layer.tactic(tokens).name();
}

TEST_F(GpuOrdering, AThousandCallsBesideABusyStreamGiveTheSameBits) {
  const Weights weights = random_weights({{}, 256, 8192}).to(gpu);
  const MemoryLoad load;
  for (const std::int64_t tokens : {1, 16}) {
    const Tensor x = Tensor::random(DType::bf16, tokens, 8192, gpu);
    for (const bool portable : {false, true}) {
      expect_equal_replays({weights, DType::bf16, gpu, {.portable = portable}}, x,
                           {weights, x.view(), 1, every_output}, 1000, load);
    }
  }
}

/// The layer is deep enough for every ring to wrap many times.
TEST_F(GpuOrdering, LongReplaysOfEveryTacticGiveTheSameBits) {
  const MemoryLoad load;
  for (const LayerSpec& spec :
       {LayerSpec{{}, 2304, 16384},
        LayerSpec{{WeightType::int4, 32, ZeroKind::offset}, 2304, 16384, DType::f16},
        LayerSpec{{WeightType::int8, 64, ZeroKind::point}, 2304, 16384, DType::f16},
        LayerSpec{{WeightType::int8, 16}, 2304, 16384}, LayerSpec{Scheme::parse("bf16"), 2304, 8192},
        LayerSpec{Scheme::parse("w4a8-fast"), 2304, 8192},
        LayerSpec{{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group}, 2304, 8192},
        LayerSpec{Scheme::parse("nvfp4"), 2304, 8192, DType::bf16, DType::e4m3},
        LayerSpec{Scheme::parse("mxfp4a16"), 2304, 8192, DType::f16, DType::e8m0},
        LayerSpec{.scheme = {},
                  .outputs = 2304,
                  .inputs = 8192,
                  .has_pre_scale = true,
                  .pre_scale_dtype = DType::bf16}}) {
    const Weights weights = random_weights(spec).to(gpu);
    // Tokens that fill a tile are copied by stages, and others by boxes.
    const std::int64_t tokens = spec.activation_dtype == DType::f16 ? 13 : 16;
    const Tensor x = Tensor::random(spec.activation_dtype, tokens, spec.inputs, gpu);
    const detail::OutputCheck check(weights, x.view(), 1, every_output);
    for (const Linear& layer : all_tactics(weights, spec.activation_dtype, gpu)) {
      expect_equal_replays(layer, x, check, 200, load);
    }
  }
}

/// Blocks take several patches here, so a loader runs ahead into the next while the last is stored.
TEST_F(GpuOrdering, LongReplaysOfManyPatchesGiveTheSameBits) {
  const MemoryLoad load;
  for (const char* scheme : {"w4a8-fast", "fp8"}) {
    const Weights weights =
        random_weights({.scheme = Scheme::parse(scheme), .outputs = 7000, .inputs = 1024, .has_bias = true})
            .to(gpu);
    const Tensor x = Tensor::random(DType::bf16, 620, 1024, gpu);
    const detail::OutputCheck check(weights, x.view(), 1, every_output);
    for (const Linear& layer : all_tactics(weights, DType::bf16, gpu)) {
      if (layer.tactic(1).name().find("x1, split 1") != std::string::npos)
        expect_equal_replays(layer, x, check, 25, load);
    }
  }
}

void expect_first_call_to_be_captured(const Scheme& scheme) {
  const LayerSpec spec{.scheme = scheme, .outputs = 512, .inputs = 1000, .has_pre_scale = true};
  const Weights weights = random_weights(spec).to(gpu);
  for (const bool portable : {false, true}) {
    for (const std::int64_t tokens : {0, 3, 300}) {
      const Buffer packed = poisoned_buffer(spec.packed_size(), gpu);
      const Linear layer(spec, packed.bytes(), gpu, {.portable = portable});
      const Tensor x(DType::bf16, tokens, 1000, gpu);
      const Tensor y(DType::bf16, tokens, 512, gpu);
      const Tensor eager(DType::bf16, tokens, 512, gpu);
      const Buffer workspace(layer.workspace_size(tokens), gpu);
      const Graph graph([&](Stream stream) {
        pack(weights, DType::bf16, packed.bytes(), gpu, stream);
        layer.forward(x.view(), y.view(), workspace.bytes(), stream);
      });
      for (int replay = 0; replay < 100; ++replay) {
        fill_random(x.view(), 1, replay);
        graph.launch(nullptr);
        layer.forward(x.view(), eager.view(), workspace.bytes());
        ASSERT_TRUE(bytes_of(y.buffer()) == bytes_of(eager.buffer())) << tokens << " rows, replay " << replay;
      }
      EXPECT_TRUE(passed(detail::OutputCheck(weights, x.view(), 1, every_output)(y.view())));
      EXPECT_EQ(cudaGetLastError(), cudaSuccess) << tokens << " rows";
    }
  }
}

TEST_F(GpuOrdering, TheFirstCallOfALayerCanBeCaptured) {
  for (const char* scheme : {"w4a16", "w4a8", "bf16"})
    expect_first_call_to_be_captured(Scheme::parse(scheme));
}

/// Each round packs other weights into one buffer, and runs it between two settled layers. All three share a
/// workspace, and each one's output is the next one's input.
std::vector<float> run_chain(std::int64_t tokens, bool dependent_launch) {
  constexpr int rounds = 1000;
  const LayerSpec spec{{}, 1024, 1024};
  const std::array alternatives{random_weights(spec, 1).to(gpu), random_weights(spec, 2).to(gpu)};
  const Linear plain(alternatives[0], DType::bf16, gpu, {.dependent_launch = dependent_launch});
  const Linear staged(random_weights({.scheme = Scheme::parse("w4a8"),
                                      .outputs = 1024,
                                      .inputs = 1024,
                                      .has_pre_scale = true,
                                      .has_bias = true}),
                      DType::bf16, gpu, {.dependent_launch = dependent_launch});
  const Buffer packed(spec.packed_size(), gpu);
  const Linear repacked = plain.with_buffer(packed.bytes());
  const Buffer workspace(staged.workspace_size(tokens), gpu);
  Tensor x = Tensor::random(DType::bf16, tokens, 1024, gpu);
  Tensor y(DType::bf16, tokens, 1024, gpu);

  const OwnedStream stream = make_stream();
  const Graph two_rounds([&](Stream captured) {
    for (const Weights& weights : alternatives) {
      pack(weights, DType::bf16, packed.bytes(), gpu, captured);
      for (const Linear* layer : {&repacked, &plain, &staged}) {
        // Each layer multiplies the norm by about 1.9; this alpha keeps it steady.
        layer->forward(x.view(), y.view(), workspace.bytes(), captured, {.alpha = 0.5F});
        std::swap(x, y);
      }
    }
  });
  for (int round = 0; round < rounds; round += 2) two_rounds.launch(stream.get());
  synchronize(gpu, stream.get());
  return values_of(x.view());
}

TEST_F(GpuOrdering, DependentLaunchChangesNoBitOfAChainOnFreshWeights) {
  for (const std::int64_t tokens : {1, 16, 100}) EXPECT_EQ(run_chain(tokens, true), run_chain(tokens, false));
}

TEST_F(GpuOrdering, ACallAllocatesNothingAndLeavesANewThreadWithoutAContext) {
  const Weights weights =
      random_weights({.scheme = {}, .outputs = 256, .inputs = 256, .has_pre_scale = true});
  const Linear layer(weights, DType::bf16, gpu);
  const detail::Trial trial(weights, DType::bf16, gpu, 40);
  const Buffer workspace(layer.workspace_size(40), gpu);
  trial.poison();
  std::jthread([&] {
    const std::int64_t allocations = allocation_count();
    layer.forward(trial.x(), trial.y(), workspace.bytes());
    EXPECT_EQ(allocation_count(), allocations);
    CUcontext context = nullptr;
    ASSERT_EQ(GARFISH_DRIVER_FUNCTION(cuCtxGetCurrent)(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).join();
  EXPECT_TRUE(passed(trial.judge()));
}

void expect_two_streams_to_share_a_layer(Stream first, Stream second) {
  const Weights weights = random_weights({{}, 1024, 2048}).to(gpu);
  const Linear layer(weights, DType::bf16, gpu);
  const detail::Trial few(weights, DType::bf16, gpu, 1);
  const detail::Trial many(weights, DType::bf16, gpu, 4096);
  const Buffer few_workspace(layer.workspace_size(1), gpu);
  const Buffer many_workspace(layer.workspace_size(4096), gpu);
  few.poison();
  many.poison();
  for (int round = 0; round < 1000; ++round) {
    layer.forward(few.x(), few.y(), few_workspace.bytes(), first);
    layer.forward(many.x(), many.y(), many_workspace.bytes(), second);
  }
  synchronize(gpu, first);
  synchronize(gpu, second);
  EXPECT_TRUE(passed(few.judge()));
  EXPECT_TRUE(passed(many.judge()));
}

TEST_F(GpuOrdering, TwoStreamsShareALayer) {
  expect_two_streams_to_share_a_layer(make_stream().get(), make_stream().get());
}

TEST_F(GpuOrdering, TwoStreamsShareALayerOnAnEighthOfTheGpu) {
  const auto partition = detail::gpu::Partition::divide(0, 8).front();
  const auto stream_in_partition = [&] {
    partition->enter();
    return make_stream();
  };
  expect_two_streams_to_share_a_layer(std::async(std::launch::async, stream_in_partition).get().get(),
                                      std::async(std::launch::async, stream_in_partition).get().get());
}

}  // namespace
}  // namespace garfish::testing
