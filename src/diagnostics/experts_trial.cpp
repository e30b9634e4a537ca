#include "diagnostics/experts_trial.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>
#include <set>

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/random.hpp"
#include "devices/matrix_maker.hpp"
#include "diagnostics/output_check.hpp"
#include "layer/experts_plan.hpp"
#include "layer/operands.hpp"
#include "weights/mixture.hpp"

namespace garfish::detail {
namespace {

enum Seed : std::uint8_t { input_seed = 1, id_seed, weight_seed };

/// A token's ids differ, as far as there are enough. If `skewed`, every other route goes to the first tenth.
std::vector<std::int32_t> random_ids(const Mixture& mixture, std::int64_t tokens, bool skewed) {
  std::vector<std::int32_t> experts(count_all_experts(mixture));
  std::iota(experts.begin(), experts.end(), 0);
  const std::int64_t favourites = skewed ? std::max<std::int64_t>((std::ssize(experts) + 5) / 10, 1) : 0;
  std::vector<std::int32_t> ids;
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::array pools{std::span(experts).first(favourites), std::span(experts).subspan(favourites)};
    for (int choice = 0; choice < mixture.top_k; ++choice) {
      const bool is_favourite = !pools[0].empty() && (ids.size() % 2 == 0 || pools[1].empty());
      std::span<std::int32_t>& pool = pools[is_favourite ? 0 : 1];
      if (pool.empty()) {
        ids.push_back(experts.front());
        continue;
      }
      std::swap(pool.front(), pool[random_bits(id_seed, std::ssize(ids)) % pool.size()]);
      ids.push_back(pool.front());
      pool = pool.subspan(1);
    }
  }
  return ids;
}

/// The routes of each expert that has any, by its index in the layer.
std::map<int, std::vector<std::int32_t>> routes_by_expert(const Mixture& mixture,
                                                          std::span<const std::int32_t> ids) {
  std::map<int, std::vector<std::int32_t>> routes;
  for (std::int32_t route = 0; route < std::ssize(ids); ++route) {
    const int expert = ids[route] - mixture.first_expert;
    if (expert >= 0 && expert < mixture.experts) routes[expert].push_back(route);
  }
  return routes;
}

/// Whether just the routes that have an expert have a row, and each its own.
bool are_rows_sound(const std::map<int, std::vector<std::int32_t>>& routes,
                    std::span<const int> row_of_route) {
  std::set<int> rows;
  for (const auto& [expert, own] : routes) {
    for (const std::int32_t route : own) {
      const int row = row_of_route[route];
      if (row < 0 || row >= std::ssize(row_of_route) || !rows.insert(row).second) return false;
    }
  }
  return std::ranges::count(row_of_route, nowhere) + std::ssize(rows) == std::ssize(row_of_route);
}

void add(Verification& all, const Verification& step) {
  all = {.passed = all.passed && step.passed,
         .worst_error = std::max(all.worst_error, step.worst_error),
         .relative_error = std::max(all.relative_error, step.relative_error),
         .compared = all.compared + step.compared,
         .total = all.total + step.total};
}

}  // namespace

ExpertsTrial::ExpertsTrial(const ExpertWeights& weights, const ExpertsSpec& spec, Device device,
                           std::int64_t tokens, std::int64_t routings, bool skewed)
    : weights_(weights), mixture_(spec.mixture), routings_(routings) {
  check_route_count(tokens, mixture_.top_k);
  const MatrixMaker make{owners_, device};
  x_ = make.matrix(spec.up.activation_dtype, tokens, spec.hidden_size());
  y_ = make.matrix(x_.dtype, tokens, x_.columns);
  fill_random(x_, 1, input_seed);
  ids_ = random_ids(mixture_, routings * tokens, skewed);
  const Matrix route_weights = make.matrix(DType::f32, routings * tokens, mixture_.top_k);
  fill_random(route_weights, 0.5F, weight_seed);
  all_routings_ = {ConstMatrix(make.row(DType::int32, ids_).data, DType::int32,
                               {routings * tokens, mixture_.top_k}, device),
                   route_weights};

  const std::int64_t routes = tokens * mixture_.top_k;
  for (std::int64_t index = 0; index < routings; ++index) {
    for (const auto& [expert, own] :
         routes_by_expert(mixture_, std::span(ids_).subspan(index * routes, routes))) {
      reached_experts_ += 1 / static_cast<double>(routings);
      held_routes_ += static_cast<double>(own.size()) / static_cast<double>(routings);
    }
  }
}

void ExpertsTrial::prepare(const Experts& layer) {
  if (y_.rows == 0) return;
  const std::size_t needed = layer.workspace_size(x_.rows);
  if (workspace_.size() < needed) workspace_ = Buffer(needed, x_.device);
  const Memory& memory = backend_of(x_.device).memory();
  memory.fill(workspace_.data(), 0xFF, workspace_.size(), nullptr);
  memory.fill(y_.data, 0xFF, extent_bytes(y_), nullptr);
  memory.synchronize(nullptr);
}

void ExpertsTrial::run(const Experts& layer, std::int64_t index, Stream stream) {
  last_routing_ = index % routings_;
  layer.forward(x_, routing_at(last_routing_), y_, workspace_.bytes(), stream);
}

Verification ExpertsTrial::judge(const Experts& layer, int most_experts) const {
  Verification all{.passed = true};
  if (y_.rows == 0) return all;
  const Device device = x_.device;
  const ExpertsWorkspace left = layer.pipeline(x_.rows).lay_out(workspace_.data(), x_.rows, device);
  std::vector<int> row_of_route(left.outputs.rows);
  copy(row_of_route.data(), Device::cpu(), left.table.row_of_route, device,
       row_of_route.size() * sizeof(int));
  const auto routes = routes_by_expert(
      mixture_, std::span(ids_).subspan(last_routing_ * row_of_route.size(), row_of_route.size()));
  if (!are_rows_sound(routes, row_of_route)) return {.worst_error = std::numeric_limits<double>::infinity()};

  const ConstMatrix route_weights = routing_at(last_routing_).weights;
  const ConstMatrix input_weights = mixture_.weights_on_input ? route_weights : ConstMatrix();
  const std::int64_t stride = ceil_div(std::ssize(routes), most_experts);
  const std::int64_t products =
      affordable_products(device, Effort::thorough) / (2 * std::max(std::ssize(routes), std::ptrdiff_t{16}));
  std::int64_t passed_over = 0;
  for (const auto& [index, own] : routes) {
    if (passed_over++ % stride != 0) continue;
    std::vector<std::shared_ptr<const void>> owners;
    const MatrixMaker make{owners, device};
    const auto* picked = static_cast<const std::int32_t*>(make.row(DType::int32, own).data);
    const auto rows_of = [&, count = std::ssize(own)](const ConstMatrix& from, const int* rows,
                                                      const ConstMatrix& factors = {}) {
      const Matrix to = make.matrix(from.dtype, count, from.columns);
      backend_of(device).jobs().run(PickRoutes{from, picked, rows, mixture_.top_k, factors, to}, nullptr);
      return to;
    };
    const Expert expert = weights_.expert(index);
    const Matrix intermediates = rows_of(left.intermediates, left.table.row_of_route);
    add(all, OutputCheck(expert.up.to(device), rows_of(x_, nullptr, input_weights),
                         {.activation = mixture_.activation}, x_.dtype, x_.dtype, products)(intermediates));
    add(all, OutputCheck(expert.down.to(device), intermediates, 1,
                         products)(rows_of(left.outputs, left.table.row_of_route)));
  }
  const ConstMatrix output_weights = mixture_.weights_on_input ? ConstMatrix() : route_weights;
  add(all,
      OutputCheck({left.outputs, left.table.row_of_route, mixture_.top_k, output_weights}, products)(y_));
  return all;
}

double ExpertsTrial::checked_us(const Experts& layer, const ColdCopies& packed, Effort effort) {
  prepare(layer);
  const auto call = [&](std::int64_t index, Stream stream) {
    run(layer.with_buffer(packed[index]), index, stream);
  };
  const double us = backend_of(x_.device).timer().time_us(call, routings_, effort);
  if (!judge(layer, effort == Effort::quick ? 1 : 4).passed)
    fail(ErrorCode::internal, layer.tactic(x_.rows).name(), " gave a wrong result for ", x_.rows, " rows");
  return us;
}

Routing ExpertsTrial::routing_at(std::int64_t index) const {
  return {all_routings_.ids.row_range(index * x_.rows, x_.rows),
          all_routings_.weights.row_range(index * x_.rows, x_.rows)};
}

ColdCopies cold_copies_of(const ExpertWeights& weights, const ExpertsSpec& spec, Device device) {
  constexpr std::size_t cycled_bytes = std::size_t{512} << 20;
  const std::size_t call_bytes = spec.expert_size() * std::min(spec.mixture.top_k, spec.mixture.experts);
  const auto calls = static_cast<std::int64_t>(device.is_cuda() ? 1 + ceil_div(cycled_bytes, call_bytes) : 1);
  return {spec.packed_size(), device, calls, [&](std::span<std::byte> packed) {
            for (std::int32_t index = 0; index < spec.mixture.experts; ++index) {
              const Expert expert = weights.expert(index);
              pack(expert, spec, index, packed, device);
              synchronize(device);  // Packing must finish before the expert's weights are freed.
            }
          }};
}

std::int64_t count_routings(const ExpertsSpec& spec, std::int64_t tokens, const ColdCopies& packed) {
  // Once a call reaches most experts, routings differ little, and the next copy is enough to clear the cache.
  const bool reaches_most = tokens * spec.mixture.top_k >= 8 * std::int64_t{count_all_experts(spec.mixture)};
  return reaches_most ? std::min(packed.fewest() + 1, packed.count())
                      : round_up(std::int64_t{16}, packed.count());
}

}  // namespace garfish::detail

garfish::Verification garfish::verify(const Experts& layer, const ExpertWeights& weights,
                                      std::int64_t tokens) {
  const ExpertsSpec& spec = layer.spec();
  const ExpertsSpec given = ExpertsSpec::of(weights, spec.up.activation_dtype);
  detail::require(given.mixture == spec.mixture && given.up.outputs == spec.up.outputs &&
                      given.up.inputs == spec.up.inputs && given.down.outputs == spec.down.outputs &&
                      given.down.inputs == spec.down.inputs && given.up.y_columns() == spec.up.y_columns(),
                  "the weights differ from the layer in their shape or mixture: they are ",
                  given.description(), "; the layer is ", spec.description());
  detail::ExpertsTrial trial(weights, spec, layer.device(), tokens);
  trial.prepare(layer);
  trial.run(layer, 0, nullptr);
  return trial.judge(layer, max_experts);
}
