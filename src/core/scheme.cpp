#include "garfish/scheme.hpp"

#include <utility>

#include "core/errors.hpp"

namespace garfish {
namespace {

constexpr std::pair<std::string_view, Scheme> named_schemes[] = {
    {"w4a16", {WeightType::int4}},
    {"w8a16", {WeightType::int8}},
    {"w4a8", {.weight_type = WeightType::int4, .input_rounding = InputRounding::fp8_per_token}},
    {"w4a8-fast", {.weight_type = WeightType::int4_fast, .input_rounding = InputRounding::fp8_per_token}},
    {"fp8", {WeightType::fp8, Scheme::whole_row, ZeroKind::symmetric, InputRounding::fp8_per_token}},
    {"fp8a16", {WeightType::fp8, Scheme::whole_row}},
    {"nvfp4", {WeightType::nvfp4, 16, ZeroKind::symmetric, InputRounding::nvfp4}},
    {"nvfp4a16", {WeightType::nvfp4, 16}},
    {"mxfp4a16", {WeightType::mxfp4, 32}},
    {"f32", {WeightType::f32, Scheme::whole_row}},
    {"tf32", {WeightType::tf32, Scheme::whole_row}},
    {"f16", {WeightType::f16, Scheme::whole_row}},
    {"bf16", {WeightType::bf16, Scheme::whole_row}}};

}  // namespace

Scheme Scheme::parse(std::string_view name) {
  std::string known;
  for (const auto& [word, scheme] : named_schemes) {
    if (word == name) return scheme;
    known += detail::concat(known.empty() ? "" : ", ", word);
  }
  detail::fail(ErrorCode::invalid_argument, "unknown scheme ", detail::quoted(name), "; use one of ", known);
}

std::string Scheme::name() const {
  const bool rounds = input_rounding != InputRounding::none;
  for (const auto& [word, scheme] : named_schemes) {
    if (scheme.weight_type == weight_type && (scheme.input_rounding != InputRounding::none) == rounds)
      return std::string(word);
  }
  return "an unknown scheme";
}

std::string Scheme::description() const {
  std::string text = name();
  if (is_dense() || dtype() == DType::e2m1) return text;
  if (group_outputs == 1) {
    text += group_size == whole_row ? " row" : detail::concat(" g", group_size);
  } else if (group_outputs == all_outputs && group_size == whole_row) {
    text += " tensor";
  } else {
    const auto side = [](std::int32_t size) { return size == 0 ? "all" : std::to_string(size); };
    text += detail::concat(" ", side(group_outputs), "x", side(group_size));
  }
  if (zero_kind != ZeroKind::symmetric) text += zero_kind == ZeroKind::point ? " zp" : " offset";
  if (input_rounding == InputRounding::fp8_static) text += " x-static";
  if (input_rounding == InputRounding::fp8_per_group) text += " x-g128";
  if (input_rounding == InputRounding::fp8_per_group_pow2) text += " x-g128-pow2";
  return text;
}

}  // namespace garfish
