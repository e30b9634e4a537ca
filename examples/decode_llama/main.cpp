// Usage: decode_llama MODEL_FOLDER [TOKEN...]
// Decodes a small Llama greedily, quantized or dense, with four calls a block: the norms, the residuals and
// SwiGLU are inside them. It prints the new tokens' ids, and checks each against a plain float model.

#include <algorithm>
#include <cstdlib>
#include <garfish/garfish.hpp>
#include <iostream>
#include <string>
#include <vector>

#include "attention.hpp"
#include "plain_llama.hpp"

namespace {

using garfish::DType;
using garfish::Linear;
using garfish::Matrix;

constexpr int new_tokens = 12;

/// One row on a device, with the way to and from floats on the host.
class Row {
 public:
  Row(DType dtype, std::int64_t columns, garfish::Device device)
      : memory_(columns * garfish::bit_width(dtype) / 8, device),
        view_(memory_.data(), dtype, {columns}, device) {}

  [[nodiscard]] const Matrix& view() const { return view_; }

  void set(const garfish::ConstMatrix& on_host) const {
    const Row local(view_.dtype, view_.columns, garfish::Device::cpu());
    garfish::convert(on_host, local.view_);
    garfish::copy(view_.data, view_.device, local.view_.data, local.view_.device, memory_.size());
  }

  [[nodiscard]] std::vector<float> get() const {
    const Row local(view_.dtype, view_.columns, garfish::Device::cpu());
    garfish::copy(local.view_.data, local.view_.device, view_.data, view_.device, memory_.size());
    return floats_of(local.view_);
  }

 private:
  garfish::Buffer memory_;
  Matrix view_;
};

class Llama {
 public:
  Llama(const garfish::Checkpoint& checkpoint, garfish::Device device)
      : checkpoint_(checkpoint),
        device_(device),
        embeddings_(checkpoint.tensors().read("model.embed_tokens.weight")),
        final_norm_(load_norm("model.norm")),
        head_(load(head_of(checkpoint))) {
    for (std::int64_t index = 0; index < checkpoint.config().integer("num_hidden_layers"); ++index)
      blocks_.push_back(load_block("model.layers." + std::to_string(index) + "."));
  }

  std::vector<float> logits_after(std::int64_t token) {
    const Row hidden = row(embeddings_.matrix.columns);
    hidden.set(embeddings_.matrix.row_range(token, 1));
    const Matrix& h = hidden.view();
    for (Block& block : blocks_) {
      std::vector<float> qkv;
      for (const Linear& layer : block.qkv)
        std::ranges::copy(apply(layer, h, {.norm = block.attention_norm}).get(), std::back_inserter(qkv));
      const std::vector<float> values = block.attention(qkv);
      const Row attended = row(std::ssize(values));
      attended.set({values.data(), DType::f32, {std::ssize(values)}});
      block.out.forward(attended.view(), h, workspace_.bytes(), nullptr, {.residual = h});

      const Row inner = apply(block.gate_up, h, {.norm = block.mlp_norm});
      block.down.forward(inner.view(), h, workspace_.bytes(), nullptr, {.residual = h});
    }
    const Row logits(DType::f32, head_.spec().outputs, device_);
    head_.forward(h, logits.view(), workspace_.bytes(), nullptr, {.norm = final_norm_});
    return logits.get();
  }

 private:
  struct Block {
    garfish::RmsNorm attention_norm;
    std::vector<Linear> qkv;  ///< One layer, unless their schemes or input orders differ.
    Attention attention;
    Linear out;
    garfish::RmsNorm mlp_norm;
    Linear gate_up;
    Linear down;
  };

  Block load_block(const std::string& prefix) {
    const auto weights = [&](const char* layer) { return checkpoint_.weights(prefix + layer); };
    std::vector parts{weights("self_attn.q_proj"), weights("self_attn.k_proj"), weights("self_attn.v_proj")};
    if (garfish::can_fuse(parts)) parts = {garfish::fuse(parts)};
    std::vector<Linear> qkv;
    std::ranges::transform(parts, std::back_inserter(qkv), [this](const auto& part) { return load(part); });
    return {load_norm(prefix + "input_layernorm"),
            qkv,
            Attention(checkpoint_.config()),
            load(weights("self_attn.o_proj")),
            load_norm(prefix + "post_attention_layernorm"),
            load(garfish::gated(weights("mlp.gate_proj"), weights("mlp.up_proj"))),
            load(weights("mlp.down_proj"))};
  }

  /// All layers share one workspace.
  Linear load(const garfish::Weights& weights) {
    Linear layer(weights, embeddings_.matrix.dtype, device_);
    if (layer.workspace_size(1) > workspace_.size())
      workspace_ = garfish::Buffer(layer.workspace_size(1), device_);
    return layer;
  }

  garfish::RmsNorm load_norm(const std::string& name) {
    const garfish::Tensor weight = checkpoint_.tensors().read(name + ".weight");
    norm_weights_.push_back(row(weight.matrix.columns));
    norm_weights_.back().set(weight.matrix);
    return {norm_weights_.back().view(), epsilon_of(checkpoint_.config())};
  }

  [[nodiscard]] Row row(std::int64_t columns) const { return {embeddings_.matrix.dtype, columns, device_}; }

  [[nodiscard]] Row apply(const Linear& layer, const Matrix& x,
                          const garfish::ForwardOptions& options) const {
    Row y = row(layer.spec().y_columns());
    layer.forward(x, y.view(), workspace_.bytes(), nullptr, options);
    return y;
  }

  garfish::Checkpoint checkpoint_;
  garfish::Device device_;
  garfish::Tensor embeddings_;
  garfish::Buffer workspace_;
  std::vector<Row> norm_weights_;
  garfish::RmsNorm final_norm_;
  Linear head_;
  std::vector<Block> blocks_;
};

/// Rounding to 16 bits may break a near tie the other way, but no more.
bool is_best(std::int64_t token, const std::vector<float>& logits) {
  const auto [least, greatest] = std::ranges::minmax(logits);
  return logits[token] >= greatest - 0.01F * (greatest - least);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: decode_llama MODEL_FOLDER [TOKEN...]");
  const auto checkpoint = garfish::Checkpoint::open(argv[1], {.weight_only = true});
  if (checkpoint.config().string("model_type") != "llama") throw std::runtime_error("the model is no Llama");
  std::vector<std::int64_t> tokens;
  for (const char* argument : std::span(argv + 2, argv + argc)) tokens.push_back(std::stoll(argument));
  if (tokens.empty()) tokens.push_back(1);

  Llama model(checkpoint, garfish::Device::preferred());
  PlainLlama judge(checkpoint);
  const std::size_t end = tokens.size() + new_tokens;
  for (std::size_t place = 0; tokens.size() < end; ++place) {
    const std::vector<float> logits = model.logits_after(tokens[place]);
    const std::vector<float> expected = judge.logits_after(tokens[place]);
    if (place + 1 < tokens.size()) continue;
    tokens.push_back(std::ranges::max_element(logits) - logits.begin());
    if (!is_best(tokens.back(), expected)) throw std::runtime_error("the plain model chooses another token");
    std::cout << tokens.back() << (tokens.size() < end ? ' ' : '\n');
  }
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
