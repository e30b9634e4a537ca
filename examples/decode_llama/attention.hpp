#pragma once

// Grouped-query attention with rotary positions, in plain floats on the host. Garfish has no attention.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <garfish/garfish.hpp>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

/// One block's attention, with the keys and values of the tokens so far.
class Attention {
 public:
  explicit Attention(const garfish::ModelConfig& config)
      : heads_(config.integer("num_attention_heads")),
        key_heads_(config.contains("num_key_value_heads") ? config.integer("num_key_value_heads") : heads_),
        head_size_(config.contains("head_dim") ? config.integer("head_dim")
                                               : config.integer("hidden_size") / heads_) {
    for (const char* key : {"rope_theta", "rope_parameters.rope_theta"}) {
      if (config.contains(key)) theta_ = config.number(key);
    }
    const char* kind = "rope_parameters.rope_type";
    if (config.contains("rope_scaling") || (config.contains(kind) && config.string(kind) != "default"))
      throw std::runtime_error("this example has only plain rotary positions");
  }

  /// Takes the next token's queries, keys and values, side by side.
  std::vector<float> operator()(std::vector<float> qkv) {
    const std::span all(qkv);
    for (std::size_t head = 0; head < heads_ + key_heads_; ++head)
      rotate(all.subspan(head * head_size_, head_size_));
    cache_.emplace_back(qkv.begin() + static_cast<std::ptrdiff_t>(heads_ * head_size_), qkv.end());

    std::vector<float> result(heads_ * head_size_);
    for (std::size_t head = 0; head < heads_; ++head) {
      const std::size_t key = head / (heads_ / key_heads_) * head_size_;
      const std::size_t value = key + key_heads_ * head_size_;
      const std::vector<float> shares = softmax_of_scores(all.subspan(head * head_size_, head_size_), key);
      for (std::size_t token = 0; token < cache_.size(); ++token) {
        for (std::size_t index = 0; index < head_size_; ++index)
          result[head * head_size_ + index] += shares[token] * cache_[token][value + index];
      }
    }
    return result;
  }

 private:
  void rotate(std::span<float> head) const {
    const std::size_t half = head_size_ / 2;
    for (std::size_t index = 0; index < half; ++index) {
      const double angle = static_cast<double>(cache_.size()) /
                           std::pow(theta_, static_cast<double>(index) / static_cast<double>(half));
      const double first = head[index];
      const double second = head[index + half];
      head[index] = static_cast<float>(first * std::cos(angle) - second * std::sin(angle));
      head[index + half] = static_cast<float>(second * std::cos(angle) + first * std::sin(angle));
    }
  }

  [[nodiscard]] std::vector<float> softmax_of_scores(std::span<const float> query, std::size_t key) const {
    std::vector<float> scores;
    scores.reserve(cache_.size());
    for (const std::vector<float>& token : cache_) {
      scores.push_back(std::inner_product(query.begin(), query.end(), &token[key], 0.0F) /
                       std::sqrt(static_cast<float>(head_size_)));
    }
    const float best = std::ranges::max(scores);
    for (float& score : scores) score = std::exp(score - best);
    const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
    for (float& score : scores) score /= total;
    return scores;
  }

  std::size_t heads_;
  std::size_t key_heads_;
  std::size_t head_size_;
  double theta_ = 10000;
  std::vector<std::vector<float>> cache_;  ///< Each token's keys, and then its values.
};
