// The fields that several plugins have.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "fields.hpp"
#include "layer_contract.hpp"

namespace garfish::tensorrt {

inline constexpr Field type_id_field{"type_id", FieldType::int32};
inline constexpr Field constant_weights_field{"constant_weights", FieldType::int32};
inline constexpr Field tuning_seconds_field{"tuning_seconds", FieldType::f32};

/// Reads TensorRT's code for one of these types.
DType read_dtype(const Fields& fields, std::string_view field, std::initializer_list<DType> allowed);
std::int64_t read_count(const Fields& fields, std::string_view field);
/// False if it is absent.
bool read_flag(const Fields& fields, std::string_view field);

float read_alpha(const Fields& fields);
/// For weights that come as inputs.
Packing read_packing(const Fields& fields);
double read_tuning_seconds(const Fields& fields);

}  // namespace garfish::tensorrt
