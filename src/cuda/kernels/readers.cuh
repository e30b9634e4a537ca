#pragma once

// The `TileReader` of every format.

#include "cuda/kernels/fp4_reader.cuh"
#include "cuda/kernels/integer_reader.cuh"
#include "cuda/kernels/row_major_reader.cuh"
