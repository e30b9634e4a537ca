#pragma once

// Marks a function that kernels share with the host. Without nvcc it is an ordinary inline function.
#ifdef __CUDACC__
#define GARFISH_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define GARFISH_HOST_DEVICE inline
#endif
