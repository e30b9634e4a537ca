// Whole blocks as chains of dependent launches.

#include <algorithm>

#include "cuda/streams.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

const Device gpu = Device::cuda();
constexpr std::int64_t hidden = 2048;

class GpuBlocks : public GpuTest {};

/// A pre-norm MLP, in both ways to add its residual. Each call overwrites what the one before has read.
class Mlp {
 public:
  Mlp(const Scheme& scheme, std::int64_t tokens, bool dependent_launch)
      : gate_up_(
            sample_weights({.scheme = scheme, .outputs = 2 * hidden, .inputs = hidden, .gate = Gate{}}, gpu),
            DType::bf16, gpu, {.dependent_launch = dependent_launch}),
        down_(sample_weights({scheme, hidden, hidden}, gpu), DType::bf16, gpu,
              {.dependent_launch = dependent_launch}),
        stream_(DType::bf16, tokens, hidden, gpu),
        inner_(DType::bf16, tokens, hidden, gpu),
        update_(DType::bf16, tokens, hidden, gpu),
        workspace_(std::max(gate_up_.workspace_size(tokens), down_.workspace_size(tokens)), gpu) {}

  /// The cost model may prefer cuBLASLt, which leaves the gate to a third launch.
  void avoid_cublas() {
    const std::vector<Tactic> tactics = gate_up_.tactics(stream_.view().rows);
    gate_up_ = gate_up_.with_tactic(*std::ranges::find_if(
        tactics, [](const Tactic& tactic) { return tactic.name().find("cuBLASLt") == std::string::npos; }));
  }

  void enqueue_gate_up(Stream stream) const {
    gate_up_.forward(stream_.view(), inner_.view(), workspace_.bytes(), stream, {.norm = {weight_.view()}});
  }

  void enqueue_blocks(Stream stream) const {
    const Matrix& h = stream_.view();
    fill_random(h, 1, 1, stream);
    for (int block = 0; block < 4; ++block) {
      enqueue_gate_up(stream);
      down_.forward(inner_.view(), update_.view(), workspace_.bytes(), stream);
      gate_up_.forward(update_.view(), inner_.view(), workspace_.bytes(), stream,
                       {.norm = {weight_.view()}, .input_residual = h, .input_sum = h});
      down_.forward(inner_.view(), h, workspace_.bytes(), stream, {.residual = h});
    }
  }

  [[nodiscard]] std::vector<std::byte> result() const { return bytes_of(stream_.buffer()); }

 private:
  Linear gate_up_;
  Linear down_;
  Tensor weight_ = Tensor::random(DType::bf16, 1, hidden, gpu);
  Tensor stream_;
  Tensor inner_;
  Tensor update_;
  Buffer workspace_;
};

TEST_F(GpuBlocks, ChainedReplaysGiveTheBitsOfPlainCalls) {
  const MemoryLoad load;
  const detail::gpu::OwnedStream stream = detail::gpu::make_stream();
  for (const char* scheme : {"w4a16", "w4a8"}) {
    for (const std::int64_t tokens : {1, 16, 100, 300}) {
      const Mlp plain(Scheme::parse(scheme), tokens, false);
      const Mlp chained(Scheme::parse(scheme), tokens, true);
      plain.enqueue_blocks(nullptr);
      const std::vector<std::byte> expected = plain.result();
      const Graph graph([&](Stream capturing) { chained.enqueue_blocks(capturing); });
      for (int replay = 0; replay < 20; ++replay) {
        if (replay % 2 == 1) load.add();
        graph.launch(stream.get());
        synchronize(gpu, stream.get());
        ASSERT_TRUE(chained.result() == expected) << scheme << ", " << tokens << " rows, replay " << replay;
      }
    }
  }
}

TEST_F(GpuBlocks, NormRoundingProductAndGateAreTwoLaunches) {
  for (const char* scheme : {"w4a16", "w4a8", "fp8"}) {
    for (const std::int64_t tokens : {1, 64, 2048}) {
      Mlp mlp(Scheme::parse(scheme), tokens, true);
      mlp.avoid_cublas();
      EXPECT_EQ(Graph([&](Stream stream) { mlp.enqueue_gate_up(stream); }).nodes(), 2U)
          << scheme << ", " << tokens;
    }
  }
}

}  // namespace
}  // namespace garfish::testing
