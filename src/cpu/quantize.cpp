#include "cpu/quantize.hpp"

#include <atomic>

#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "weights/quantizer.hpp"

namespace garfish::detail::cpu {
namespace {

/// The job is a copy, which cannot alias what it writes, so its fields stay in registers.
template <class Element>
std::uint64_t quantize_items(const Quantization job, std::int64_t begin, std::int64_t end) {
  std::uint64_t fault = Quantization::no_fault;
  for (std::int64_t item = begin; item < end; ++item)
    fault = std::min(fault, job.quantize_item<Element>(item));
  return fault;
}

void lower(std::uint64_t& shared, std::uint64_t value) {
  const std::atomic_ref least(shared);
  std::uint64_t known = least.load();
  while (value < known && !least.compare_exchange_weak(known, value)) {
  }
}

}  // namespace

void quantize(const Quantization& job) {
  constexpr int weights_worth_a_thread = 8192;
  const int grain = ceil_div(weights_worth_a_thread, job.group_size());
  with_float_type(job.dense.dtype, [&]<class Element>(Element) {
    parallel_for(job.count(), grain, [&job](std::int64_t begin, std::int64_t end) {
      lower(*job.first_fault, quantize_items<Element>(job, begin, end));
    });
  });
}

}  // namespace garfish::detail::cpu
