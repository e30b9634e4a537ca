#include "cuda/quantize/quantize.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "core/sizes.hpp"
#include "cuda/quantize/search.cuh"
#include "cuda/quantize/unclipped.cuh"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {
namespace {

/// Few, so that a layer with whole-row groups still reaches every multiprocessor.
constexpr int item_threads = 64;
constexpr std::int64_t most_blocks = std::numeric_limits<std::int32_t>::max();

/// Serves every method and layout with the CPU's own code, a thread for each item.
template <class Element>
__global__ void __launch_bounds__(item_threads) quantize_items(const __grid_constant__ Quantization job) {
  for (std::int64_t item = std::int64_t{blockIdx.x} * item_threads + threadIdx.x; item < job.count();
       item += std::int64_t{gridDim.x} * item_threads) {
    report_fault(job, job.quantize_item<Element>(item));
  }
}

struct Plan {
  void (*kernel)(Quantization);
  std::int64_t blocks;
  int threads;
};

/// Its rows are contiguous, and begin and end on the edges of aligned vectors.
bool has_vector_rows(const ConstMatrix& matrix) {
  const int elements = static_cast<int>(sizeof(uint4)) * 8 / bit_width(matrix.dtype);
  return matrix.column_stride == 1 && matrix.columns % elements == 0 && matrix.row_stride % elements == 0 &&
         is_aligned(matrix.data, sizeof(uint4));
}

template <class Region>
Plan region_plan(const ConstMatrix& dense, void (*kernel)(Quantization)) {
  return {kernel, ceil_div(dense.rows, Region::channels) * ceil_div(dense.columns, Region::inputs),
          region_threads};
}

template <class Element, class Format>
std::optional<Plan> fast_plan(const Quantization& job) {
  const ConstMatrix& dense = job.dense;
  if (job.form == CodeForm::pairs) {
    if (!has_vector_rows(dense.transposed()) || !has_vector_rows(job.codes)) return std::nullopt;
    return region_plan<ColumnRegion>(dense, absmax_of_columns<Element, Int4, CodeForm::pairs>);
  }
  const bool is_symmetric = job.rule.scheme.zero_kind == ZeroKind::symmetric;
  if (job.searches) {
    if (!has_vector_rows(dense)) return std::nullopt;
    return Plan{is_symmetric ? search_rows<Element, Format, ZeroKind::symmetric>
                             : search_rows<Element, Format, ZeroKind::point>,
                ceil_div(job.count(), search_threads), search_threads};
  }
  if (has_vector_rows(dense)) {
    return region_plan<RowRegion>(dense, is_symmetric ? unclipped_rows<Element, Format, ZeroKind::symmetric>
                                                      : unclipped_rows<Element, Format, ZeroKind::point>);
  }
  if (!is_symmetric || !has_vector_rows(dense.transposed())) return std::nullopt;
  return region_plan<ColumnRegion>(dense, absmax_of_columns<Element, Format, CodeForm::rows>);
}

template <class Element>
Plan plan_for(const Quantization& job) {
  const Scheme& scheme = job.rule.scheme;
  if constexpr (sizeof(Element) == sizeof(Half)) {
    if (job.importance == nullptr && scheme.zero_kind != ZeroKind::offset &&
        scheme.group_size != Scheme::whole_row && job.dense.columns % run_inputs == 0) {
      const std::optional<Plan> plan = stored_type(scheme.weight_type) == WeightType::int4
                                           ? fast_plan<Element, Int4>(job)
                                           : fast_plan<Element, Int8>(job);
      if (plan && plan->blocks <= most_blocks) return *plan;
    }
  }
  return {quantize_items<Element>, std::min(ceil_div(job.count(), item_threads), most_blocks), item_threads};
}

}  // namespace

void launch_quantization(const Quantization& job, Stream stream) {
  const Plan plan =
      with_float_type(job.dense.dtype, [&job]<class Element>(Element) { return plan_for<Element>(job); });
  plan.kernel<<<static_cast<unsigned>(plan.blocks), plan.threads, 0, stream>>>(job);
  check(cudaGetLastError(), "launch the quantizer");
}

}  // namespace garfish::detail::gpu
