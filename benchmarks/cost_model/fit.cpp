// Usage: fit_costs src/cuda/tactics/costs.cpp RECORDING.json...
//
// Fits the cost model to what `record_times` measured, from the constants that were compiled in. It rewrites
// the numbers in the source file, and prints how much slower than the fastest the model's choices are.

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <numeric>
#include <regex>
#include <sstream>

#include "core/errors.hpp"
#include "core/parallel.hpp"
#include "recording.hpp"

namespace garfish::costs {
namespace {

using Vector = std::vector<double>;
using Problems = std::vector<Problem>;

/// Every constant is positive, so the search moves their logarithms.
constexpr std::size_t constants = sizeof(Costs) / sizeof(double);
using Point = std::array<double, constants>;

Costs costs_at(Point point) {
  for (double& value : point) value = std::exp(value);
  return std::bit_cast<Costs>(point);
}

Point point_of(const Costs& costs) {
  auto point = std::bit_cast<Point>(costs);
  for (double& value : point) value = std::log(value);
  return point;
}

double dot(const Vector& one, const Vector& other) {
  return std::transform_reduce(one.begin(), one.end(), other.begin(), 0.0);
}

/// Choosing needs only the ratios within a problem, so the error that its tactics share counts for little.
void add_errors_of_times(Vector& errors, const Problem& problem, Vector estimates, const Vector& weights) {
  constexpr double shared_weight = 0.3;
  std::ranges::transform(estimates, problem.times, estimates.begin(),
                         [](double estimate, const Timed& timed) { return std::log(estimate / timed.us); });
  const double shared = dot(weights, estimates) / std::reduce(weights.begin(), weights.end());
  std::ranges::transform(estimates, weights, std::back_inserter(errors), [&](double error, double weight) {
    return weight * (error - (1 - shared_weight) * shared);
  });
}

/// How much slower than the fastest the choice is. Close estimates share the choice, so that this has a
/// slope.
double expected_loss(const Problem& problem, Vector estimates) {
  constexpr double sharpness = 60;
  const double least = std::ranges::min(estimates);
  Vector losses;
  const double least_us = problem.fastest().us;
  for (const Timed& timed : problem.times) losses.push_back(std::log(timed.us / least_us));
  for (double& estimate : estimates) estimate = std::pow(least / estimate, sharpness);
  return dot(estimates, losses) / std::reduce(estimates.begin(), estimates.end());
}

/// The errors whose squares the fit makes small.
class Errors {
 public:
  /// A time counts for more the nearer it is to winning, whether in fact or by the estimates at `start`.
  Errors(const Problems& problems, const Point& start) : problems_(problems) {
    constexpr double near = 0.1;
    const Costs costs = costs_at(start);
    for (const Problem& problem : problems) {
      const double least_estimate = problem.estimate_us(problem.choice(costs), costs);
      Vector& weights = weights_.emplace_back();
      for (const Timed& timed : problem.times) {
        const double behind = std::log(
            std::min(timed.us / problem.fastest().us, problem.estimate_us(timed, costs) / least_estimate));
        weights.push_back(1 / (1 + std::pow(behind / near, 2)));
      }
    }
  }

  /// A problem has an error for each of its times, and one for its choice. The last few errors hold a
  /// constant in place if no time depends on it.
  Vector operator()(const Point& point) const {
    constexpr double choice_weight = 16;
    constexpr double anchor_weight = 0.3;
    const Costs costs = costs_at(point);
    Vector errors;
    auto weights = weights_.begin();
    for (const Problem& problem : problems_) {
      Vector estimates;
      for (const Timed& timed : problem.times) estimates.push_back(problem.estimate_us(timed, costs));
      add_errors_of_times(errors, problem, estimates, *weights++);
      errors.push_back(choice_weight * expected_loss(problem, estimates));
    }
    for (std::size_t index = 0; index < constants; ++index)
      errors.push_back(anchor_weight * (point[index] - anchor_[index]));
    return errors;
  }

 private:
  const Problems& problems_;
  Point anchor_ = point_of(detail::gpu::fitted_costs);
  std::vector<Vector> weights_;
};

/// A Gauss-Newton step, by Gauss-Jordan elimination of the normal equations.
Point step_from(Point point, const Errors& errors_at) {
  constexpr double nudge = 1e-4;
  const Vector errors = errors_at(point);
  std::vector<Vector> slopes(constants);
  detail::parallel_for(constants, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) {
      Point nudged = point;
      nudged[index] += nudge;
      slopes[index] = errors_at(nudged);
      std::ranges::transform(slopes[index], errors, slopes[index].begin(),
                             [&](double after, double before) { return (after - before) / nudge; });
    }
  });
  std::vector<Vector> rows(constants);
  for (std::size_t row = 0; row < constants; ++row) {
    for (const Vector& slope : slopes) rows[row].push_back(dot(slopes[row], slope));
    rows[row].push_back(-dot(slopes[row], errors));
  }
  for (std::size_t pivot = 0; pivot < constants; ++pivot) {
    for (std::size_t row = 0; row < constants; ++row) {
      const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (std::size_t column = 0; column <= constants; ++column)
        rows[row][column] -= factor * rows[pivot][column];
    }
  }
  // The model is far from linear, so a full step can overshoot.
  for (int halvings = 0; halvings < 8; ++halvings) {
    Point next = point;
    for (std::size_t row = 0; row < constants; ++row)
      next[row] += std::ldexp(rows[row].back() / rows[row][row], -halvings);
    if (const Vector left = errors_at(next); dot(left, left) < dot(errors, errors)) return next;
  }
  return point;
}

void report(const Problems& problems, const Costs& costs) {
  std::map<std::string_view, Vector> ratios;
  std::map<std::string_view, int> untimed;
  for (const Problem& problem : problems) {
    ratios[problem.layer->kind.name].push_back(problem.choice(costs).us / problem.fastest().us);
    untimed[problem.layer->kind.name] += problem.prefers_untimed(costs) ? 1 : 0;
  }
  fmt::print("{:16}{:>9}{:>7}{:>7}{:>7}{:>9}\n", "", "problems", "mean", "95%", "worst", "untimed");
  for (auto& [name, values] : ratios) {
    std::ranges::sort(values);
    fmt::print("{:16}{:9}{:7.3f}{:7.3f}{:7.3f}{:9}\n", name, values.size(),
               std::reduce(values.begin(), values.end()) / static_cast<double>(values.size()),
               values[values.size() * 95 / 100], values.back(), untimed[name]);
  }
}

void rewrite(const std::string& path, const Costs& costs) {
  std::string rest = (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  std::string source;
  const std::regex number("= [0-9][0-9.e+-]*");
  for (const double value : std::bit_cast<Point>(costs)) {
    std::smatch found;
    detail::require(std::regex_search(rest, found, number), path, " has too few numbers");
    source += fmt::format("{}= {:.4g}", found.prefix().str(), value);
    rest = found.suffix();
  }
  detail::require(!(std::ofstream(path) << source << rest << std::flush).fail(), "cannot write ", path);
}

void fit(const std::vector<std::string>& arguments) {
  constexpr int steps = 14;
  Problems problems;
  for (std::size_t index = 1; index < arguments.size(); ++index)
    std::ranges::move(read_recording(arguments[index]), std::back_inserter(problems));
  detail::require(!problems.empty(), "give costs.cpp, and then the recordings");
  detail::start_cpu_threads();
  Point point = point_of(detail::gpu::fitted_costs);
  for (int step = 0; step < steps; ++step) point = step_from(point, Errors(problems, point));
  report(problems, costs_at(point));
  rewrite(arguments[0], costs_at(point));
}

}  // namespace
}  // namespace garfish::costs

int main(int count, char** arguments) try {
  garfish::costs::fit({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  std::cerr << "fit_costs: " << error.what() << "\n";
  return 1;
}
