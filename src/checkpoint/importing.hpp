#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"
#include "garfish/weights.hpp"

// What every importer needs.

namespace garfish::detail {

[[noreturn]] void refuse(const Json& setting, std::string_view what);
/// Refuses any choice but the usual one.
void expect_choice(const Json& setting, std::string_view usual);
/// Refuses widths other than 4 and 8.
WeightType integer_type(const Json& bits);

void check_header(const StoredTensor& tensor, const TensorHeader& expected);
/// The layer has exactly these tensors, and perhaps a bias. One that is not understood would usually change
/// the result.
void check_layer_tensors(const std::string& layer, std::int64_t outputs, std::vector<TensorHeader> expected,
                         const TensorMap& tensors);

/// Maps a tensor of floats for as long as `weights` live.
ConstMatrix keep_floats(Weights& weights, const StoredTensor& stored);

}  // namespace garfish::detail
