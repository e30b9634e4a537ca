#include "cpu/experts_executor.hpp"

#include <algorithm>
#include <span>

#include "backend/expected_load.hpp"
#include "core/errors.hpp"
#include "cpu/executor.hpp"

namespace garfish::detail::cpu {
namespace {

/// Runs one expert after another, each with all threads.
class SerialExecutor final : public ExpertsExecutor {
 public:
  SerialExecutor(const ExpertsLayout& layout, const Kernel& up, const Kernel& down)
      : layout_(layout), up_(make_executor(layout.up, up)), down_(make_executor(layout.down, down)) {}

  [[nodiscard]] std::string name() const override { return concat(up_->name(), "; ", down_->name()); }

  [[nodiscard]] double estimated_us(std::int64_t tokens) const override {
    double us = 0;
    for (const auto& [experts, rows] : expected_load(layout_.spec.mixture, tokens))
      us += experts * (up_->estimated_us(rows) + down_->estimated_us(rows));
    return us;
  }

  [[nodiscard]] std::string summation_order() const override {
    return concat(up_->summation_order(), "; ", down_->summation_order());
  }

  /// With repeated ids, one expert may get every route.
  [[nodiscard]] std::size_t scratch_size(std::int64_t tokens) const override {
    const std::int64_t rows = tokens * layout_.spec.mixture.top_k;
    return std::max(up_->scratch_size(rows), down_->scratch_size(rows));
  }

  [[nodiscard]] ExpertsTraits traits() const override {
    return {.up_input = up_->traits().input, .down_input = down_->traits().input};
  }

  [[nodiscard]] BlockCut block_cut(std::int64_t tokens) const override {
    return {.most_rows = static_cast<int>(tokens * layout_.spec.mixture.top_k), .step = 1};
  }

  void run(const RoutedProduct& product) const override {
    const ProductExecutor& executor = product.projection == Projection::up ? *up_ : *down_;
    for (const TokenBlock& block : std::span(product.table.blocks, product.table.counts->blocks)) {
      executor.run({.packed = product.packed + layout_.offset(block.expert, product.projection),
                    .settled = true,
                    .x = {.rows = product.x.rows.row_range(block.first_row, block.rows)},
                    .alpha = 1,
                    .device_alpha = nullptr,
                    .finish = product.finish,
                    .y = product.y.row_range(block.first_row, block.rows),
                    .exchange = nullptr,
                    .scratch = product.scratch,
                    .dependent = false,
                    .stream = nullptr});
    }
  }

 private:
  ExpertsLayout layout_;
  std::unique_ptr<const ProductExecutor> up_;
  std::unique_ptr<const ProductExecutor> down_;
};

}  // namespace

Executors make_experts_executors(const ExpertsLayout& layout, const InstructionSet& instructions) {
  Executors executors;
  for (const Kernel& up : instructions.kernels(layout.up)) {
    for (const Kernel& down : instructions.kernels(layout.down)) {
      if (up.loop == down.loop && up.panel_tokens == down.panel_tokens)
        executors.push_back(std::make_unique<SerialExecutor>(layout, up, down));
    }
  }
  return executors;
}

}  // namespace garfish::detail::cpu
