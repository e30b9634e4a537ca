#include "cpu/dispatcher.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "core/parallel.hpp"
#include "weights/scores.hpp"

namespace garfish::detail::cpu {
namespace {

template <class Function>
void for_each_row(std::int64_t rows, std::int64_t row_elements, const Function& function) {
  constexpr std::int64_t elements_worth_a_thread = 8192;
  parallel_for(rows, ceil_div(elements_worth_a_thread, row_elements),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t row = begin; row < end; ++row) function(row);
               });
}

void choose_for(const Choosing& job, std::int64_t token) {
  const auto experts = static_cast<int>(job.logits.columns);
  const auto logit = [&](std::int64_t expert) { return load_float(job.logits, token, expert); };
  Scores scores{job.options.scoring, -std::numeric_limits<float>::infinity(), 0};
  for (int expert = 0; expert < experts; ++expert) scores.largest = std::fmax(scores.largest, logit(expert));
  for (int expert = 0; expert < experts; ++expert) scores.total += scores.softmax_term(logit(expert));
  std::array<std::uint32_t, max_experts> keys{};
  for (int expert = 0; expert < experts; ++expert)
    keys[expert] = scores.sort_key(logit(expert), job.options.choice_bias, expert);

  std::array<float, max_top_k> chosen{};
  float chosen_total = 0;
  for (int choice = 0; choice < job.ids.columns; ++choice) {
    const auto best = std::max_element(keys.begin(), keys.begin() + experts) - keys.begin();
    keys[best] = 0;
    store(job.ids.data, element_index(job.ids, token, choice), static_cast<std::int32_t>(best));
    chosen[choice] = scores(logit(best));
    chosen_total += chosen[choice];
  }
  for (int choice = 0; choice < job.ids.columns; ++choice)
    store_float(job.weights, token, choice, route_weight(job.options, chosen[choice], chosen_total));
}

void combine_for(const Combining& job, std::int64_t token) {
  std::array<std::pair<int, float>, max_top_k> terms{};
  std::size_t count = 0;
  for (int choice = 0; choice < job.top_k; ++choice) {
    const int row = job.row_of_route[token * job.top_k + choice];
    if (row != nowhere)
      terms[count++] = {row, job.weights.data != nullptr ? load_float(job.weights, token, choice) : 1};
  }
  for (std::int64_t column = 0; column < job.y.columns; ++column) {
    float sum = 0;
    for (const auto& [row, weight] : std::span(terms).first(count))
      sum += weight * load_float(job.rows, row, column);
    if (job.residual.data != nullptr)
      sum = round_to(job.y.dtype, sum) + load_float(job.residual, token, column);
    store_float(job.y, token, column, sum);
  }
}

class CpuDispatcher final : public Dispatcher {
 public:
  void prepare() const override { start_cpu_threads(); }

  void choose(const Choosing& job, Stream /*stream*/) const override {
    for_each_row(job.logits.rows, job.logits.columns, [&](std::int64_t token) { choose_for(job, token); });
  }

  void sort(const Sorting& job, bool /*dependent*/, Stream /*stream*/) const override {
    const auto& [routes, cut, table] = job;
    std::array<int, max_experts> places{};  // First each expert's count of rows, and then its next row.
    for (int route = 0; route < routes.count(); ++route) {
      if (const int expert = routes.expert_of(route); expert != nowhere) ++places[expert];
    }
    RouteTable::Counts counts{};
    for (int expert = 0; expert < routes.experts; ++expert) {
      const int rows = std::exchange(places[expert], counts.rows);
      for (int index = 0; index < cut.blocks(rows); ++index)
        table.blocks[counts.blocks++] = {expert, counts.rows, rows, index};
      counts.rows += rows;
    }
    *table.counts = counts;
    for (int route = 0; route < routes.count(); ++route) {
      const int expert = routes.expert_of(route);
      table.row_of_route[route] = expert != nowhere ? places[expert]++ : nowhere;
      if (expert != nowhere) table.route_of_row[table.row_of_route[route]] = route;
    }
  }

  /// The products apply the pre-scale, the order and the rounding, so this only ever gathers and weighs.
  void pass_over_rows(const RoutedPass& job, bool /*dependent*/, Stream /*stream*/) const override {
    const ConstMatrix& x = job.pass.x;
    for_each_row(job.table.counts->rows, x.columns, [&](std::int64_t row) {
      const int route = job.table.route_of_row[row];
      const int token = job.routes.token_of(route);
      const float weight = job.weighs ? job.routes.weight_of(route) : 1;
      for (std::int64_t column = 0; column < x.columns; ++column)
        store_float(job.pass.to, row, column, weight * load_float(x, token, column));
    });
  }

  void combine(const Combining& job, const gpu::Exchange* /*exchange*/, bool /*dependent*/,
               Stream /*stream*/) const override {
    for_each_row(job.y.rows, job.y.columns * job.top_k, [&](std::int64_t token) { combine_for(job, token); });
  }
};

}  // namespace

const Dispatcher& dispatcher() {
  static const CpuDispatcher instance;
  return instance;
}

}  // namespace garfish::detail::cpu
