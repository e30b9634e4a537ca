#include "common_fields.hpp"

#include <cmath>
#include <string>

#include "garfish/tuning.hpp"

namespace garfish::tensorrt {

DType read_dtype(const Fields& fields, std::string_view field, std::initializer_list<DType> allowed) {
  const std::int32_t given = fields.integer(field);
  std::string choices;
  for (const DType dtype : allowed) {
    if (type_code(dtype) == given) return dtype;
    choices.append(choices.empty() ? "" : " or ").append(std::to_string(type_code(dtype)));
    choices.append(" for ").append(name(dtype));
  }
  refuse("the field ", field, " is ", given, " but must be ", choices);
}

std::int64_t read_count(const Fields& fields, std::string_view field) {
  const std::int64_t count = fields.integer(field);
  require(count > 0, "the field ", field, " is ", count, " but must be positive");
  return count;
}

bool read_flag(const Fields& fields, std::string_view field) {
  const std::int32_t value = fields.integer(field, 0);
  require(value == 0 || value == 1, "the field ", field, " is ", value, " but must be 0 or 1");
  return value == 1;
}

float read_alpha(const Fields& fields) {
  const float alpha = fields.real("alpha");
  require(std::isfinite(alpha), "the field alpha is not finite");
  return alpha;
}

Packing read_packing(const Fields& fields) {
  return read_flag(fields, constant_weights_field.name) ? Packing::at_first_call : Packing::on_each_call;
}

double read_tuning_seconds(const Fields& fields) {
  if (!fields.has(tuning_seconds_field.name)) return TuneOptions{}.budget_seconds;
  const float seconds = fields.real(tuning_seconds_field.name);
  require(std::isfinite(seconds) && seconds >= 0, "the field tuning_seconds must be finite, and 0 or more");
  return seconds;
}

}  // namespace garfish::tensorrt
