#pragma once

#include <string>
#include <utility>

#include "backend/executor.hpp"

namespace garfish::detail {

/// Is estimated at a fixed time and a time for each token, and needs some bytes for each token.
class Modelled final : public Executor {
 public:
  Modelled(std::string name, double fixed_us, double token_us, std::size_t token_bytes = 0,
           std::string order = "")
      : name_(std::move(name)),
        fixed_us_(fixed_us),
        token_us_(token_us),
        token_bytes_(token_bytes),
        order_(std::move(order)) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] double estimated_us(std::int64_t tokens) const override {
    return fixed_us_ + token_us_ * static_cast<double>(tokens);
  }
  [[nodiscard]] std::size_t scratch_size(std::int64_t tokens) const override { return token_bytes_ * tokens; }
  [[nodiscard]] std::string summation_order() const override { return order_; }

 private:
  std::string name_;
  double fixed_us_;
  double token_us_;
  std::size_t token_bytes_;
  std::string order_;
};

/// A model's calls need no other workspace.
inline std::size_t scratch_of(const Executor& executor, std::int64_t tokens) {
  return executor.scratch_size(tokens);
}

}  // namespace garfish::detail
