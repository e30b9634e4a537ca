#include "cpu/quantize.hpp"

#include <atomic>

#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "cpu/processor.hpp"
#include "quantizer/quantizer.hpp"

namespace garfish::detail::cpu {
namespace {

/// The job is a copy, which cannot alias what it writes, so its fields stay in registers.
template <class Element>
[[gnu::flatten]] std::uint64_t quantize_items(const Quantization job, std::int64_t begin, std::int64_t end) {
  std::uint64_t fault = Quantization::no_fault;
  for (std::int64_t item = begin; item < end; ++item)
    fault = std::min(fault, job.quantize_item<Element>(item));
  return fault;
}

#ifdef __x86_64__
/// The same arithmetic in wider vectors.
template <class Element>
[[gnu::flatten, gnu::target("avx2")]] std::uint64_t quantize_items_avx2(const Quantization job,
                                                                        std::int64_t begin,
                                                                        std::int64_t end) {
  return quantize_items<Element>(job, begin, end);
}
#endif

template <class Element>
auto fastest_quantizer() {
#ifdef __x86_64__
  if (has_avx2()) return &quantize_items_avx2<Element>;
#endif
  return &quantize_items<Element>;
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
  const auto quantizer =
      with_float_type(job.dense.dtype, []<class Element>(Element) { return fastest_quantizer<Element>(); });
  parallel_for(job.count(), grain, [&](std::int64_t begin, std::int64_t end) {
    lower(*job.first_fault, quantizer(job, begin, end));
  });
}

}  // namespace garfish::detail::cpu
