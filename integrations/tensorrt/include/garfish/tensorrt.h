#pragma once

// What an application calls in libgarfish_tensorrt.so, from C99 or C++. TensorRT finds the rest itself.

#include "garfish/garfish.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Gives a communicator, which must be on the current GPU, to the GemmAllReduce layers there whose field
/// `group` holds these ranks, in any order. A null one withdraws it. An execution context keeps the first
/// that it finds, and the handle may be destroyed at once.
///
/// The cause of a failure goes to TensorRT's logger, or without one to standard error.
GARFISH_API garfish_status garfish_tensorrt_set_communicator(const int32_t* group, int32_t group_size,
                                                             const garfish_communicator* communicator);

#ifdef __cplusplus
}
#endif
