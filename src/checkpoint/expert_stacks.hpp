#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "checkpoint/expert_family.hpp"
#include "checkpoint/safetensors.hpp"

namespace garfish::detail {

/// What to make of a matrix that has the outputs of both the gate and the up projection.
enum class FusedMatrices : std::uint8_t {
  kept,  ///< Unless the outputs alternate.
  split,
};

/// Views of each expert's share in the tensors of a module that stacks its experts. Their keys are the names
/// that they would have in a file with a layer for each matrix, such as "P.3.down_proj.weight", and they are
/// arranged as in such a file.
TensorMap::Entries unstack(std::string_view module, const std::vector<const StoredTensor*>& tensors,
                           const ExpertFamily& family, FusedMatrices fused);

}  // namespace garfish::detail
