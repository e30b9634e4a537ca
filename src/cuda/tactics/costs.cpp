#include "cuda/tactics/costs.hpp"

namespace garfish::detail::gpu {

// `fit_costs` writes these numbers.
const Costs fitted_costs{
    .conversion =
        {
            .dense = 0.8112,
            .for_fp8 = 0.8411,
            .fp8 = 1.688,
            .nvfp4 = 1.451,
            .mxfp4 = 1.269,
            .two_steps = 1.173,
            .fine = 1.624,
            .int8 = 1.131,
        },
    .decode =
        {
            .converting = 23.08,
            .multiplying = 0.3285,
            .latency = 356.6,
            .tile_latency = 163.9,
            .token_latency = 9.827,
            .power = 1.431,
            .launch_us = 0.6501,
        },
    .mma_batch =
        {
            .converting = 42.89,
            .multiplying = 0.7254,
            .latency = 1159,
            .tile_latency = 125.9,
            .token_latency = 4.75,
            .power = 0.5028,
            .launch_us = 0.3651,
        },
    .batch =
        {
            .converting = 78.72,
            .multiplying = 1.19,
            .latency = 15.09,
            .tile_latency = 411.8,
            .token_latency = 0.04395,
            .power = 0.008273,
            .launch_us = 0.6427,
        },
    .fp8_batch =
        {
            .converting = 14.16,
            .multiplying = 0.154,
            .latency = 92.95,
            .tile_latency = 72.74,
            .token_latency = 3.397,
            .power = 0.2957,
            .launch_us = 0.6388,
        },
    .w4a8_batch =
        {
            .converting = 73.67,
            .multiplying = 0.2882,
            .latency = 533.2,
            .tile_latency = 493.5,
            .token_latency = 2.403,
            .power = 0.07536,
            .launch_us = 0.4908,
        },
    .fast_w4a8_batch =
        {
            .converting = 115.1,
            .multiplying = 0.4975,
            .latency = 144.6,
            .tile_latency = 190.7,
            .token_latency = 0.8357,
            .power = 0.06433,
            .launch_us = 1.562,
        },
    .group_scale_clocks = 0.6963,
    .group_scale_latency = 2.648,
    .load_latency_clocks = 1911,
    .dram_latency_clocks = 922.9,
    .loader_clocks = 86.58,
    .copying_clocks = 0.02144,
    .loop_overlap = 3.005,
    .power_per_byte = 2.623e-05,
    .rereading = 1.716,
    .copy_bytes = 12.25,
    .dram_overlap = 3.021,
    .sharing_dram = 1.318,
    .idle_alone = 0.305,
    .idle_beside = 0.4242,
    .filling_us = 0.01678,
    .storing_us = 0.000972,
    .adding_us = 0.01904,
    .restart_us = 1.904,
    .cluster_us = 0.2327,
    .peer_us = 0.03856,
    .crowded_peer_us = 0.2021,
    .pairing_us = 3.336,
    .no_room_us = 1.046,
    .refilling_us = 0.09925,
    .row_pass_us = 1.189,
    .sharing = 0.9509,
    .doubling_up = 1.19,
    .forced_doubling_up = 1.241,
    .odd_doubling_up = 1.332,
    .cublas_dense =
        {
            .launch_us = 3.933,
            .multiplying = 1.194,
            .reading = 1.412,
            .overlap = 17.06,
            .rounding = 0.02309,
            .padding = 1.517,
        },
    .cublas_fp8 =
        {
            .launch_us = 1.185,
            .multiplying = 0.7486,
            .reading = 1.121,
            .overlap = 1.827,
            .rounding = 0.455,
            .padding = 2.151,
        },
    .cublas_blocks =
        {
            .launch_us = 4.469,
            .multiplying = 0.5422,
            .reading = 1.004,
            .overlap = 1.14,
            .rounding = 0.4178,
            .padding = 0.8013,
        },
    .expanding_us = 0.9098,
    .expanding = 1.695,
};

}  // namespace garfish::detail::gpu
