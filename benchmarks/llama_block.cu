// Usage: llama_block [SCHEME [M...]]
// Times Llama-3-8B's block, untuned: its four products alone, those with SwiGLU, and the whole block with
// both norms and residuals too. That is timed twice: with the residuals added to the outputs, and before the
// norms. An ordinary kernel stands for attention, and its time is subtracted.

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <exception>
#include <string>
#include <thread>
#include <vector>

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "devices/matrix_maker.hpp"
#include "diagnostics/cold_copies.hpp"
#include "diagnostics/output_check.hpp"
#include "garfish/garfish.hpp"

namespace garfish::detail {
namespace {

constexpr int hidden = 4096;
constexpr int qkv_outputs = 6144;
constexpr int intermediate = 14336;
/// As many as the model has, so that L2 keeps no more of their weights than it would there.
constexpr int blocks = 32;

/// Takes the queries, and keeps their size steady. Its first block lasts about 10 microseconds.
__global__ void attend(const BFloat16* qkv, BFloat16* attended) {
  constexpr long long clocks = 17000;
  const long long start = clock64();
  for (unsigned column = threadIdx.x; column < hidden; column += blockDim.x)
    attended[blockIdx.x * hidden + column] =
        BFloat16::from(tanhf(qkv[blockIdx.x * qkv_outputs + column].to_float()));
  while (blockIdx.x == 0 && clock64() - start < clocks) {
  }
}

/// One of a block's layers, with a copy of its weights for each block.
class Layers {
 public:
  explicit Layers(const LayerSpec& spec)
      : weights_(sample_weights(spec, Device::cuda())),
        copies_(weights_, DType::bf16, blocks),
        layer_(LayerSpec::of(weights_, DType::bf16), Device::cuda(), {.cache = TuningCache::in_memory()}) {}

  [[nodiscard]] Linear operator[](std::int64_t block) const {
    return layer_.with_buffer(copies_[block]).settled();
  }
  [[nodiscard]] const Weights& weights() const { return weights_; }

 private:
  Weights weights_;
  ColdCopies copies_;
  Linear layer_;
};

struct Model {
  Layers qkv;
  Layers out;
  Layers gate_and_up;  ///< Without the gate.
  Layers gated;
  Layers down;

  explicit Model(const Scheme& scheme)
      : qkv({scheme, qkv_outputs, hidden}),
        out({scheme, hidden, hidden}),
        gate_and_up({scheme, 2 * intermediate, hidden}),
        gated({.scheme = scheme, .outputs = 2 * intermediate, .inputs = hidden, .gate = Gate{}}),
        down({scheme, hidden, intermediate}) {}
};

/// The ways to run a block on some number of tokens.
class Block {
 public:
  Block(const Model& model, int tokens) : model_(model), tokens_(tokens) {
    std::size_t size = 0;
    for (const Layers* layers : {&model.qkv, &model.out, &model.gate_and_up, &model.gated, &model.down})
      size = std::max(size, (*layers)[0].workspace_size(tokens));
    workspace_ = Buffer(size, Device::cuda());
  }

  void attention(std::int64_t /*block*/, Stream stream) const {
    attend<<<tokens_, 1024, 0, stream>>>(static_cast<const BFloat16*>(qkv_.data),
                                         static_cast<BFloat16*>(attended_.data));
  }

  /// Without norms the values would grow from block to block, so each block starts from `stream_` again.
  void products(std::int64_t block, Stream stream) const {
    model_.qkv[block].forward(stream_, qkv_, workspace_.bytes(), stream);
    attention(block, stream);
    model_.out[block].forward(attended_, update_, workspace_.bytes(), stream);
    model_.gate_and_up[block].forward(update_, halves_, workspace_.bytes(), stream);
    model_.down[block].forward(inner_, update_, workspace_.bytes(), stream);
  }

  void with_gate(std::int64_t block, Stream stream) const {
    model_.qkv[block].forward(stream_, qkv_, workspace_.bytes(), stream);
    attention(block, stream);
    model_.out[block].forward(attended_, update_, workspace_.bytes(), stream);
    model_.gated[block].forward(update_, inner_, workspace_.bytes(), stream);
    model_.down[block].forward(inner_, update_, workspace_.bytes(), stream);
  }

  void residuals_out(std::int64_t block, Stream stream) const {
    model_.qkv[block].forward(stream_, qkv_, workspace_.bytes(), stream, {.norm = norm_});
    attention(block, stream);
    model_.out[block].forward(attended_, stream_, workspace_.bytes(), stream, {.residual = stream_});
    model_.gated[block].forward(stream_, inner_, workspace_.bytes(), stream, {.norm = norm_});
    model_.down[block].forward(inner_, stream_, workspace_.bytes(), stream, {.residual = stream_});
  }

  void residuals_in(std::int64_t block, Stream stream) const {
    const ForwardOptions add_and_norm{.norm = norm_, .input_residual = stream_, .input_sum = stream_};
    model_.qkv[block].forward(update_, qkv_, workspace_.bytes(), stream, add_and_norm);
    attention(block, stream);
    model_.out[block].forward(attended_, update_, workspace_.bytes(), stream);
    model_.gated[block].forward(update_, inner_, workspace_.bytes(), stream, add_and_norm);
    model_.down[block].forward(inner_, update_, workspace_.bytes(), stream);
  }

  using Way = void (Block::*)(std::int64_t, Stream) const;

  [[nodiscard]] double time_us(Way way) const {
    for (const Matrix* matrix : {&stream_, &update_, &inner_, &qkv_}) fill_random(*matrix, 1, 1);
    synchronize(Device::cuda());
    std::this_thread::sleep_for(std::chrono::milliseconds(80));  // Clocks sag under load.
    const auto call = [&](std::int64_t block, Stream stream) { (this->*way)(block, stream); };
    return backend_of(Device::cuda()).timer().time_us(call, tokens_ <= 256 ? blocks : 4, Effort::thorough);
  }

  /// After `residuals_in`, whose last two calls leave their inputs in place.
  void check() const {
    constexpr std::int64_t products = std::int64_t{1} << 26;
    rms_norm(stream_, norm_, attended_);
    if (!OutputCheck(model_.gated.weights(), attended_, 1, products)(inner_).passed ||
        !OutputCheck(model_.down.weights(), inner_, 1, products)(update_).passed)
      fail(ErrorCode::internal, "the block's output for ", tokens_, " rows is wrong");
  }

 private:
  Matrix rows(int count, int columns) {
    const Matrix matrix = MatrixMaker{memory_, Device::cuda()}.matrix(DType::bf16, count, columns);
    fill_random(matrix, 1, 2);
    return matrix;
  }

  const Model& model_;
  int tokens_;
  std::vector<std::shared_ptr<const void>> memory_;
  Matrix stream_ = rows(tokens_, hidden);  ///< The residual stream.
  Matrix update_ = rows(tokens_, hidden);
  Matrix qkv_ = rows(tokens_, qkv_outputs);
  Matrix attended_ = rows(tokens_, hidden);
  Matrix halves_ = rows(tokens_, 2 * intermediate);
  Matrix inner_ = rows(tokens_, intermediate);
  RmsNorm norm_{rows(1, hidden)};
  Buffer workspace_;
};

/// The ways take turns, so that a drift of the clocks touches all alike.
void print_times(const Model& model, int tokens) {
  const Block block(model, tokens);
  constexpr std::array<Block::Way, 5> ways{&Block::attention, &Block::products, &Block::with_gate,
                                           &Block::residuals_out, &Block::residuals_in};
  constexpr int rounds = 3;
  std::array<std::array<double, rounds>, ways.size()> times{};
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t way = 0; way < ways.size(); ++way) times[way][round] = block.time_us(ways[way]);
  }
  block.check();
  for (auto& of_way : times) std::ranges::sort(of_way);
  const auto us = [&](int way) { return times[way][rounds / 2] - times[0][rounds / 2]; };
  std::printf("%5d %9.1f", tokens, us(1));
  for (const int way : {2, 3, 4}) std::printf(" %14.1f %6.3f", us(way), us(way) / us(1));
  std::printf("\n");
}

}  // namespace
}  // namespace garfish::detail

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const garfish::Scheme scheme = garfish::Scheme::parse(arguments.empty() ? "w4a16" : arguments[0]);
  std::vector<int> token_counts{1, 8, 16, 64, 256, 2048};
  if (arguments.size() > 1) token_counts.clear();
  for (std::size_t index = 1; index < arguments.size(); ++index)
    token_counts.push_back(std::stoi(arguments[index]));

  const garfish::detail::Model model(scheme);
  std::printf("%s, %s\n", garfish::Device::cuda().description().c_str(), scheme.description().c_str());
  std::printf("%5s %9s", "M", "products");
  for (const char* way : {"with the gate", "residuals out", "residuals in"})
    std::printf(" %14s %6s", way, "ratio");
  std::printf("\n");
  for (const int tokens : token_counts) garfish::detail::print_times(model, tokens);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
