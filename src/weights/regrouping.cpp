#include "weights/regrouping.hpp"

#include <algorithm>

#include "core/sizes.hpp"
#include "formats/formats.hpp"

namespace garfish::detail {
namespace {

using Runs = std::vector<std::vector<std::int32_t>>;

Runs runs_within(const Scheme& scheme, std::span<const std::int32_t> order, Interval inputs) {
  Runs runs(scheme.group_count(std::ssize(order)));
  for (std::int64_t position = 0; position < std::ssize(order); ++position) {
    if (order[position] < inputs.begin || order[position] >= inputs.end) continue;
    runs[position / scheme.group_size].push_back(static_cast<std::int32_t>(order[position] - inputs.begin));
  }
  return runs;
}

std::int32_t least_group_size(const Scheme& scheme) {
  if (has_integer_codes(scheme)) return step_inputs;
  return std::min(scheme.group_size, tile_inputs);
}

std::int64_t bits_per_output(const Scheme& scheme, const Runs& runs, std::int32_t group_size) {
  const int zero_bits = scheme.zero_kind == ZeroKind::point ? 8 : 16;
  const int group_bits =
      group_size * scheme.weight_bits() + 16 + (scheme.zero_kind == ZeroKind::symmetric ? 0 : zero_bits);
  std::int64_t groups = 0;
  for (const auto& run : runs) groups += ceil_div(std::ssize(run), group_size);
  return groups * group_bits;
}

}  // namespace

Regrouping regroup(const Scheme& scheme, std::span<const std::int32_t> order, Interval inputs) {
  const Runs runs = runs_within(scheme, order, inputs);
  std::int32_t best = scheme.group_size;
  for (std::int32_t size = best / 2; size >= least_group_size(scheme); size /= 2) {
    if (bits_per_output(scheme, runs, size) < bits_per_output(scheme, runs, best)) best = size;
  }

  Regrouping result{.group_size = best, .order = {}, .sources = {}};
  for (std::int64_t group = 0; group < std::ssize(runs); ++group) {
    if (runs[group].empty()) continue;
    result.order.resize(result.sources.size() * best, -1);
    result.order.insert(result.order.end(), runs[group].begin(), runs[group].end());
    result.sources.resize(ceil_div(result.order.size(), best), group);
  }
  return result;
}

}  // namespace garfish::detail
