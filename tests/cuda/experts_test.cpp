// What only a GPU can show of experts: graphs, overlapping kernels, and large problems.

#include <gmock/gmock.h>

#include <set>

#include "diagnostics/experts_trial.hpp"
#include "experts/mixtures.hpp"
#include "garfish/router.hpp"
#include "streams.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

const Device gpu = Device::cuda();

class GpuExperts : public GpuTest {};

TEST_F(GpuExperts, EveryTacticIsRightWithManyPatchesOfEveryWidth) {
  const Scheme block_fp8{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128};
  // Where I is no multiple of 64, the up projection's blocks of scales do not line up with the gate's.
  for (const auto& [scheme, intermediate] : {std::pair{Scheme{}, 520},
                                             {block_fp8, 576},
                                             {block_fp8, 520},
                                             {Scheme::parse("fp8"), 515},
                                             {Scheme::parse("bf16"), 520}}) {
    const ExpertsSpec spec =
        experts_like({.scheme = scheme, .has_bias = true}, {.experts = 40, .top_k = 4}, 1033, intermediate);
    expect_all_tactics_right(spec, gpu, {1, 8, 200, 1300}, /*skewed=*/true);
  }
}

void overwrite(const Tensor& to, const Tensor& from) {
  copy(to.buffer().data(), gpu, from.buffer().data(), gpu, to.buffer().size());
}

TEST_F(GpuExperts, GraphsThatShareAWorkspaceServeAnyRouting) {
  const ExpertsSpec spec = experts_like({}, {.experts = 4, .top_k = 2}, 128, 128);
  ExpertsSpec other = spec;
  other.up.scheme = other.down.scheme = Scheme::parse("fp8");
  const std::array layers{Experts(held_experts(spec), DType::bf16, gpu),
                          Experts(held_experts(other), DType::bf16, gpu)};
  for (const std::int64_t tokens : {4, 100}) {
    const RoutedCall captured(spec, random_ids(tokens, 2, 4), gpu);
    const Tensor y(DType::bf16, tokens, 128, gpu);
    const Buffer workspace(std::max(layers[0].workspace_size(tokens), layers[1].workspace_size(tokens)), gpu);
    const auto graph_of = [&](const Experts& layer) {
      return Graph([&](Stream stream) {
        layer.forward(captured.x.view(), captured.routing(), y.view(), workspace.bytes(), stream);
      });
    };
    const std::array graphs{graph_of(layers[0]), graph_of(layers[1])};
    std::uint64_t seed = 2;
    for (const Ids& ids : {Ids(tokens, {3, 3}), Ids(tokens, {-1, -1}), random_ids(tokens, 2, 4, 9)}) {
      const RoutedCall fresh(spec, ids, gpu, ++seed);
      overwrite(captured.x, fresh.x);
      overwrite(captured.ids, fresh.ids);
      overwrite(captured.weights, fresh.weights);
      for (std::size_t index = 0; index < graphs.size(); ++index) {
        graphs[index].launch(nullptr);
        EXPECT_TRUE(are_identical(values_of(y.view()), fresh.outputs(layers[index])));
      }
    }
  }
}

/// Blocks of a router, the choice and the experts, which all overlap and reuse their buffers. The routing of
/// each depends on the one before.
class Chain {
 public:
  Chain(const Experts& experts, std::int64_t tokens)
      : experts_(experts),
        router_(sample_weights({Scheme::parse("bf16"), 32, hidden}, gpu), DType::bf16, gpu),
        start_(Tensor::random(DType::bf16, tokens, hidden, gpu)),
        norm_weight_(DType::bf16, 1, hidden, constant(1), gpu),
        x_(DType::bf16, tokens, hidden, gpu),
        y_(DType::bf16, tokens, hidden, gpu),
        logits_(DType::f32, tokens, 32, gpu),
        ids_(DType::int32, tokens, 4, gpu),
        weights_(DType::f32, tokens, 4, gpu),
        workspace_(std::max(experts.workspace_size(tokens), router_.workspace_size(tokens)), gpu) {}

  static constexpr std::int64_t hidden = 1024;

  void enqueue(Stream stream, bool waits) const {
    const auto wait = [waits] {
      if (waits) synchronize(gpu);
    };
    convert(start_.view(), x_.view(), stream);
    for (int block = 0; block < 6; ++block) {
      router_.forward(x_.view(), logits_.view(), workspace_.bytes(), stream);
      wait();
      choose_experts(logits_.view(), ids_.view(), weights_.view(), {.renormalize = true}, stream);
      wait();
      experts_.forward(x_.view(), {ids_.view(), weights_.view()}, y_.view(), workspace_.bytes(), stream);
      wait();
      rms_norm(y_.view(), {norm_weight_.view()}, x_.view(), stream);
      wait();
    }
  }

  [[nodiscard]] std::vector<std::byte> result() const { return bytes_of(x_.buffer()); }

 private:
  Experts experts_;
  Linear router_;
  Tensor start_;
  Tensor norm_weight_;
  Tensor x_;
  Tensor y_;
  Tensor logits_;
  Tensor ids_;
  Tensor weights_;
  Buffer workspace_;
};

void expect_chains_to_repeat(int replays) {
  const MemoryLoad load;
  const auto stream = detail::gpu::make_stream();
  for (const char* name : {"w4a16", "fp8"}) {
    const ExpertsSpec spec =
        experts_like({Scheme::parse(name)}, {.experts = 32, .top_k = 4}, Chain::hidden, 512);
    const Experts layer(sample_weights(spec, gpu), DType::bf16, gpu);
    for (const std::int64_t tokens : {1, 8, 40, 300, 2000}) {
      const Chain chain(layer, tokens);
      chain.enqueue(nullptr, /*waits=*/true);
      const std::vector<std::byte> expected = chain.result();
      const Graph graph([&](Stream capturing) { chain.enqueue(capturing, /*waits=*/false); });
      for (int replay = 0; replay < replays; ++replay) {
        if (replay % 2 == 1) load.add();
        graph.launch(stream.get());
        synchronize(gpu, stream.get());
        ASSERT_TRUE(chain.result() == expected) << name << ", " << tokens << " rows, replay " << replay;
      }
    }
  }
}

TEST_F(GpuExperts, OverlappingBlocksGiveTheBitsOfSeparateOnes) {
  expect_chains_to_repeat(10);
}

TEST_F(GpuExperts, LongReplaysOfOverlappingBlocksGiveTheSameBits) {
  expect_chains_to_repeat(500);
}

TEST_F(GpuExperts, OffsetsOfRowsPass32Bits) {
  const ExpertsSpec spec = experts_like({}, {.experts = 12, .top_k = 10}, 4096, 32);
  const ExpertWeights weights = held_experts(spec, gpu);
  const Experts layer(weights, DType::bf16, gpu);
  detail::ExpertsTrial trial(weights, spec, gpu, 52430);
  trial.prepare(layer);
  trial.run(layer, 0, nullptr);
  EXPECT_TRUE(passed(trial.judge(layer, 12)));
}

TEST_F(GpuExperts, OffsetsOfExpertsPass32Bits) {
  for (const char* name : {"w8a16", "fp8a16"}) {
    const ExpertsSpec spec = experts_like({Scheme::parse(name)}, {.experts = 512, .top_k = 1}, 4096, 1024);
    const Expert last = sample_weights(spec, gpu).expert(511);
    const Buffer packed(spec.packed_size(), gpu);
    pack(last, spec, 511, packed.bytes(), gpu);
    const ExpertWeights alone = ExpertWeights::of({last}, {.top_k = 1, .first_expert = 511});
    for (const bool portable : {false, true}) {
      const Experts layer(spec, packed.bytes(), gpu, {.portable = portable});
      const Experts single(alone, DType::bf16, gpu, {.portable = portable});
      const RoutedCall call(spec, Ids(40, {511}), gpu);
      EXPECT_TRUE(are_identical(call.outputs(layer), call.outputs(single.with_tactic(layer.tactic(40)))))
          << name;
    }
  }
}

/// Racecheck slows a kernel thousands of times, so this has one tactic of each kind, and tiny problems.
TEST_F(GpuExperts, SanitizerSeesEachKindOfKernel) {
  for (const char* name : {"w4a16", "fp8", "f32"}) {
    LayerSpec model{.scheme = Scheme::parse(name), .inputs = 1, .has_bias = true};
    if (model.scheme.is_dense()) model.activation_dtype = DType::f32;
    if (model.scheme.weight_type == WeightType::fp8)
      model.scheme.input_rounding = InputRounding::fp8_per_group;
    const ExpertsSpec spec = experts_like(model, {.experts = 3, .top_k = 2}, 136, 133);
    const ExpertWeights weights = held_experts(spec);
    std::set<std::string> kinds;
    for (const Experts& layer : all_tactics(weights, model.activation_dtype, gpu)) {
      const std::string tactic = layer.tactic(1).name();
      const bool divides = tactic.find("x2") != std::string::npos;
      if (!kinds
               .insert(tactic.substr(0, tactic.find(',')) + (divides ? "+" : "") +
                       (tactic.ends_with("rows") ? "c" : ""))
               .second)
        continue;
      for (const std::int64_t tokens : {3, 19}) {
        const RoutedCall call(spec, random_ids(tokens, 2, 4), gpu);
        const Experts on_cpu(weights, model.activation_dtype, Device::cpu());
        const std::vector<float> expected = RoutedCall(spec, call.listed_ids, Device::cpu()).outputs(on_cpu);
        // Where activations are rounded to FP8, a last bit can move one by a whole level.
        const double tolerance = model.scheme.input_rounding == InputRounding::none
                                     ? tolerance_of(model.activation_dtype)
                                     : 0x1p-4;
        EXPECT_TRUE(are_close(call.outputs(layer), expected, 136, tolerance)) << name << ", " << tactic;
      }
    }
  }
  const Tensor logits = Tensor::random(DType::bf16, 5, 37, gpu);
  const Tensor ids(DType::int32, 5, 3, gpu);
  const Tensor weights(DType::f32, 5, 3, gpu);
  choose_experts(logits.view(), ids.view(), weights.view());
  EXPECT_THAT(values_of(ids.view()), ::testing::Each(::testing::AllOf(::testing::Ge(0), ::testing::Lt(37))));
}

}  // namespace
}  // namespace garfish::testing
