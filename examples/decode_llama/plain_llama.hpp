#pragma once

// The same model a step at a time, in plain floats on the host. It judges the tokens that Garfish chose.

#include <cmath>
#include <cstdint>
#include <garfish/garfish.hpp>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "attention.hpp"

inline std::vector<float> floats_of(const garfish::ConstMatrix& on_host) {
  std::vector<float> values(on_host.rows * on_host.columns);
  garfish::convert(on_host, {values.data(), garfish::DType::f32, {on_host.rows, on_host.columns}});
  return values;
}

inline float epsilon_of(const garfish::ModelConfig& config) {
  return config.contains("rms_norm_eps") ? static_cast<float>(config.number("rms_norm_eps")) : 1e-6F;
}

/// A model with tied embeddings stores no head.
inline garfish::Weights head_of(const garfish::Checkpoint& checkpoint) {
  if (checkpoint.tensors().contains("lm_head.weight")) return checkpoint.weights("lm_head");
  const garfish::Tensor embeddings = checkpoint.tensors().read("model.embed_tokens.weight");
  garfish::Weights head = garfish::Weights::dense(embeddings.matrix);
  head.owners.push_back(embeddings.owner);
  return head;
}

class PlainLlama {
 public:
  explicit PlainLlama(const garfish::Checkpoint& checkpoint)
      : checkpoint_(checkpoint),
        attentions_(checkpoint.config().integer("num_hidden_layers"), Attention(checkpoint.config())) {}

  std::vector<float> logits_after(std::int64_t token) {
    Row hidden =
        floats_of(checkpoint_.tensors().read("model.embed_tokens.weight").matrix.row_range(token, 1));
    for (std::size_t index = 0; index < attentions_.size(); ++index) {
      const std::string block = "model.layers." + std::to_string(index) + ".";
      Row normed = norm(block + "input_layernorm", hidden);
      Row qkv;
      for (const char* name : {"q_proj", "k_proj", "v_proj"})
        std::ranges::copy(multiply(block + "self_attn." + name, normed), std::back_inserter(qkv));
      add(hidden, multiply(block + "self_attn.o_proj", attentions_[index](qkv)));

      normed = norm(block + "post_attention_layernorm", hidden);
      Row inner = multiply(block + "mlp.gate_proj", normed);
      std::ranges::transform(inner, multiply(block + "mlp.up_proj", normed), inner.begin(),
                             [](float gate, float up) { return gate / (1 + std::exp(-gate)) * up; });
      add(hidden, multiply(block + "mlp.down_proj", inner));
    }
    return multiply("lm_head", norm("model.norm", hidden));
  }

 private:
  using Row = std::vector<float>;

  static void add(Row& sums, const Row& terms) {
    std::ranges::transform(sums, terms, sums.begin(), std::plus());
  }

  [[nodiscard]] Row norm(const std::string& name, Row x) const {
    const float mean = std::inner_product(x.begin(), x.end(), x.begin(), 0.0F) / static_cast<float>(x.size());
    const float root = std::sqrt(mean + epsilon_of(checkpoint_.config()));
    std::ranges::transform(x, floats_of(checkpoint_.tensors().read(name + ".weight").matrix), x.begin(),
                           [root](float value, float weight) { return value / root * weight; });
    return x;
  }

  Row multiply(const std::string& layer, const Row& x) {
    Row& matrix = matrices_[layer];
    if (matrix.empty()) {
      const garfish::Weights weights = layer == "lm_head" ? head_of(checkpoint_) : checkpoint_.weights(layer);
      matrix.resize(weights.outputs() * weights.inputs());
      garfish::dequantize(weights,
                          {matrix.data(), garfish::DType::f32, {weights.outputs(), weights.inputs()}});
    }
    Row y(matrix.size() / x.size());
    for (std::size_t output = 0; output < y.size(); ++output)
      y[output] = std::inner_product(x.begin(), x.end(), &matrix[output * x.size()], 0.0F);
    return y;
  }

  garfish::Checkpoint checkpoint_;
  std::vector<Attention> attentions_;
  std::map<std::string, Row> matrices_;
};
