// The kernel of `choose_experts`. A warp has one token, and holds its logits in registers.

#include <limits>

#include "cuda/dispatch/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/warp.cuh"
#include "formats/tile.hpp"
#include "weights/scores.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr int block_warps = 4;

/// Lane l has the experts l, l + 32 and so on. Those that do not exist get minus infinity.
template <class Element, int Count>
__device__ __forceinline__ void load_logits(float (&values)[Count], const ConstMatrix& logits,
                                            std::int64_t token) {
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    const int expert = index * warp_lanes + lane_index();
    const std::int64_t read = std::min<std::int64_t>(expert, logits.columns - 1);
    const float value = load<Element>(logits.data, element_index(logits, token, read)).to_float();
    values[index] = expert < logits.columns ? value : -std::numeric_limits<float>::infinity();
  }
}

/// Returns the best expert that is left to every lane, and clears its key.
template <int Count>
__device__ __forceinline__ int take_best(std::uint32_t (&keys)[Count]) {
  std::uint32_t own = 0;
  int own_expert = 0;
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    if (keys[index] > own) own_expert = index * warp_lanes + lane_index();
    own = std::max(own, keys[index]);
  }
  const int expert =
      __reduce_min_sync(all_lanes, own == __reduce_max_sync(all_lanes, own) ? own_expert : int{max_experts});
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    if (index * warp_lanes + lane_index() == expert) keys[index] = 0;
  }
  return expert;
}

template <int LaneExperts>
__global__ void __launch_bounds__(block_warps* warp_lanes)
    choosing_kernel(const __grid_constant__ Choosing job) {
  release_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t token = std::int64_t{blockIdx.x} * block_warps + warp_index();
  if (token >= job.logits.rows) return;

  float logits[LaneExperts];
  if (job.logits.dtype == DType::f32) {
    load_logits<Single>(logits, job.logits, token);
  } else if (job.logits.dtype == DType::f16) {
    load_logits<Half>(logits, job.logits, token);
  } else {
    load_logits<BFloat16>(logits, job.logits, token);
  }
  Scores scores{job.options.scoring, logits[0], 0};
  if (scores.scoring == Scoring::softmax) {
    for (const float logit : logits) scores.largest = std::fmax(scores.largest, logit);
    scores.largest = largest_in_lanes<warp_lanes>(scores.largest);
    for (const float logit : logits) scores.total += scores.softmax_term(logit);
    scores.total = sum_in_warp(scores.total);
  }
  std::uint32_t keys[LaneExperts];
#pragma unroll
  for (int index = 0; index < LaneExperts; ++index) {
    const int expert = index * warp_lanes + lane_index();
    keys[index] =
        expert < job.logits.columns ? scores.sort_key(logits[index], job.options.choice_bias, expert) : 0;
  }

  // Lane j ends up with the expert of choice j.
  const auto top_k = static_cast<int>(job.ids.columns);
  int chosen = 0;
#pragma unroll 1
  for (int choice = 0; choice < top_k; ++choice) {
    const int expert = take_best(keys);
    if (lane_index() == choice) chosen = expert;
  }
  const bool has_choice = lane_index() < top_k;
  const float score = has_choice ? scores(load_float(job.logits, token, chosen)) : 0;
  const float weight = route_weight(job.options, score, sum_in_warp(score));
  if (!has_choice) return;
  store(job.ids.data, element_index(job.ids, token, lane_index()), chosen);
  store(job.weights.data, element_index(job.weights, token, lane_index()), weight);
}

const void* kernel_for(std::int64_t experts) {
  if (experts <= 4 * warp_lanes) return reinterpret_cast<const void*>(&choosing_kernel<4>);
  if (experts <= 12 * warp_lanes) return reinterpret_cast<const void*>(&choosing_kernel<12>);
  return reinterpret_cast<const void*>(&choosing_kernel<max_experts / warp_lanes>);
}

}  // namespace

void load_choosing() {
  for (const int experts : {1, 12 * warp_lanes, max_experts})
    load_kernel(kernel_for(experts), nominal_shared_bytes);
}

void launch_choosing(Choosing job, bool dependent, Stream stream) {
  launch_kernel(kernel_for(job.logits.columns),
                {.grid = dim3(static_cast<unsigned>(ceil_div(job.logits.rows, block_warps))),
                 .threads = block_warps * warp_lanes,
                 .dependent = dependent,
                 .stream = stream},
                job);
}

}  // namespace garfish::detail::gpu
