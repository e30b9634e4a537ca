#pragma once

#include "checkpoint/safetensors.hpp"
#include "checkpoint/unused_parts.hpp"

namespace garfish::detail {

/// Reads the headers of the files that an index names. They have the last word on what the model holds, as in
/// transformers, but a tensor that the index lists may only be absent if the model can do without it.
TensorMap read_shards(const Path& index, const UnusedParts& unused);

}  // namespace garfish::detail
