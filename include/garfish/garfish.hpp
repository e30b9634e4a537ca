#pragma once

// The whole C++ interface. The C one is garfish.h.

#include "garfish/activation.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/communicator.hpp"
#include "garfish/device.hpp"
#include "garfish/diagnostics.hpp"
#include "garfish/error.hpp"
#include "garfish/group.hpp"
#include "garfish/linear.hpp"
#include "garfish/matrix.hpp"
#include "garfish/model.hpp"
#include "garfish/names.hpp"
#include "garfish/norm.hpp"
#include "garfish/quantize.hpp"
#include "garfish/raw_layout.hpp"
#include "garfish/scheme.hpp"
#include "garfish/shard.hpp"
#include "garfish/tensor_file.hpp"
#include "garfish/tuning.hpp"
#include "garfish/tuning_cache.hpp"
#include "garfish/weights.hpp"
