#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "files/json.hpp"
#include "garfish/scheme.hpp"

// Settings that several producers spell alike in their configs.

namespace garfish::detail {

/// The most settings that are tried on the tensors of one layer.
inline constexpr std::size_t max_settings_tried = 64;

[[noreturn]] void refuse(const Json& setting, std::string_view what);
/// Refuses any choice but the usual one.
void expect_choice(const Json& setting, std::string_view usual);
/// Refuses activations of fewer than 16 bits. AutoRound has this setting whichever format it exports.
void expect_unrounded(const Json& activation_bits);
/// Refuses the settings under which weights look like any others, but need more than a product.
void expect_plain_weights(const Json& settings);
/// The member of an object of settings for single layers that has the first of these names.
Json entry_for(const Json& entries, const std::vector<std::string>& names);
/// Keeps one of the entries that say the same.
std::vector<Json> distinct_entries(std::vector<Json> entries);
/// Equal for entries that say the same.
std::string text_of(const Json& entry);
/// Refuses widths other than 4 and 8.
WeightType integer_type(const Json& bits);
/// A number of inputs, or -1 for a whole row.
std::int32_t read_group_size(const Json& size);
/// The scheme of FP8 in blocks of [outputs, inputs], or of "OUTPUTSxINPUTS".
Scheme read_fp8_blocks(const Json& sizes);

inline constexpr Scheme fp8_per_tensor{
    .weight_type = WeightType::fp8, .group_size = Scheme::whole_row, .group_outputs = Scheme::all_outputs};

}  // namespace garfish::detail
