#include "cuda/tactics/costs.hpp"

namespace garfish::detail::gpu {

// `fit_costs` writes these numbers.
const Costs fitted_costs{
    .conversion =
        {
            .dense = 0.6,
            .for_fp8 = 0.7896,
            .rounded_to_fp8 = 1.349,
            .fp8 = 1.557,
            .nvfp4 = 1.35,
            .mxfp4 = 1.25,
            .two_steps = 1.14,
            .fine = 1.45,
            .int8 = 1.1,
        },
    .decode =
        {
            .converting = 22.44,
            .multiplying = 0.1378,
            .beside = 1.488,
            .latency = 359.1,
            .token_latency = 13.03,
            .overlap = 2.084,
            .energy = 1.044,
            .launch_us = 1.363,
        },
    .mma_batch =
        {
            .converting = 72.22,
            .multiplying = 1.472,
            .beside = 6.097,
            .latency = 717.2,
            .token_latency = 12.22,
            .overlap = 4.517,
            .energy = 0.1846,
            .launch_us = 1.041,
        },
    .batch =
        {
            .converting = 56.28,
            .multiplying = 0.9195,
            .beside = 0.1788,
            .latency = 421,
            .token_latency = 0.03065,
            .overlap = 2.925,
            .energy = 0.3479,
            .launch_us = 1.37,
        },
    .fp8_batch =
        {
            .converting = 61.19,
            .multiplying = 0.2288,
            .beside = 2.322,
            .latency = 241.2,
            .token_latency = 2.516,
            .overlap = 1.618,
            .energy = 0.2741,
            .launch_us = 0.7978,
        },
    .fast_fp8_batch =
        {
            .converting = 56.36,
            .multiplying = 0.3931,
            .beside = 3.842,
            .latency = 285.7,
            .token_latency = 0.6698,
            .overlap = 2.567,
            .energy = 0.1807,
            .launch_us = 1.278,
        },
    .group_scale_clocks = 0.2721,
    .loader_clocks = 93.15,
    .load_latency_clocks = 1356,
    .clocks_per_byte = 0.001065,
    .async_clocks_per_byte = 0.03633,
    .energy_per_byte = 0.0002464,
    .rereading = 0.7493,
    .dram_overlap = 5.729,
    .energy_overlap = 1.31,
    .filling_stages = 0.02503,
    .storing_us = 0.006613,
    .adding_us = 0.01632,
    .restart_us = 1.562,
    .cluster_us = 0.3013,
    .peer_us = 0.05006,
    .crowded_peer_us = 0.1455,
    .pairing_us = 0.7777,
    .no_room_us = 0.3527,
    .doubling_up = 1.006,
    .sharing = 1.024,
    .idling_us = 0.1434,
    .row_pass_us = 1.597,
    .cublas_dense =
        {
            .launch_us = 3.276,
            .multiplying = 1.873,
            .reading = 2.316,
            .overlap = 5.351,
            .rounding = 0.04972,
            .padding = 3.348,
        },
    .cublas_fp8 =
        {
            .launch_us = 2.537,
            .multiplying = 0.8248,
            .reading = 1.442,
            .overlap = 6.127,
            .rounding = 0.4322,
            .padding = 1.875,
        },
    .cublas_blocks =
        {
            .launch_us = 3.653,
            .multiplying = 0.7829,
            .reading = 1.205,
            .overlap = 4.065,
            .rounding = 0.3771,
            .padding = 1.054,
        },
    .expanding_us = 6.673,
    .expanding = 0.5964,
};

}  // namespace garfish::detail::gpu
