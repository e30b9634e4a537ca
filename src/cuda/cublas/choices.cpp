#include "cuda/cublas/choices.hpp"

#include <array>
#include <mutex>
#include <ranges>
#include <utility>

#include "core/errors.hpp"
#include "tuning/ranges.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr std::int64_t most_asked_tokens = std::int64_t{1} << 24;

std::int64_t next_asked(std::int64_t tokens) {
  return tokens < max_tuned_tokens ? tuned_range_end(tokens + 1) : 16 * tokens;
}

}  // namespace

const CublasChoices& CublasChoices::of(cublasLtHandle_t handle, DenseShape shape) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<cublasLtHandle_t, DenseShape>, CublasChoices>;
  shape.tokens = 0;
  const std::pair key(handle, shape);
  const std::scoped_lock lock(mutex);
  if (!known.contains(key)) known.emplace(key, CublasChoices(handle, shape));
  return known.at(key);
}

CublasChoices::CublasChoices(cublasLtHandle_t handle, DenseShape shape) {
  const std::int64_t fewest_tokens = shape.scaling == Scaling::blocks ? block_scaling_token_multiple : 1;
  for (shape.tokens = fewest_tokens; shape.tokens <= most_asked_tokens;
       shape.tokens = next_asked(shape.tokens)) {
    for (const bool has_device_alpha : {false, true}) {
      shape.has_device_alpha = has_device_alpha;
      CublasProduct product(handle, shape);
      std::array<cublasLtMatmulHeuristicResult_t, 8> results{};
      for (const cublasLtMatmulHeuristicResult_t& result : product.suggest(results)) {
        if (product.accepts(result.algo)) by_most_tokens_[shape.tokens].push_back(result.algo);
      }
    }
  }
  if (by_most_tokens_.empty()) fail(ErrorCode::device, "cuBLASLt has no algorithm for this layer");
}

const cublasLtMatmulAlgo_t& CublasChoices::best_for(CublasProduct& product) const {
  const auto first_accepted = [&](auto&& ranges) -> const cublasLtMatmulAlgo_t* {
    for (const auto& [most_tokens, algorithms] : ranges) {
      for (const cublasLtMatmulAlgo_t& algorithm : algorithms) {
        if (product.accepts(algorithm)) return &algorithm;
      }
    }
    return nullptr;
  };
  const auto own_range = by_most_tokens_.lower_bound(product.tokens());
  const cublasLtMatmulAlgo_t* best = first_accepted(std::ranges::subrange(own_range, by_most_tokens_.end()));
  if (best == nullptr)
    best = first_accepted(std::ranges::subrange(by_most_tokens_.begin(), own_range) | std::views::reverse);
  if (best == nullptr)
    fail(ErrorCode::unsupported, "cuBLASLt cannot run ", product.tokens(), " rows of this layer in one call");
  return *best;
}

}  // namespace garfish::detail::gpu
