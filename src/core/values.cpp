// Names, parsing and checks for the public value types.

#include <charconv>
#include <utility>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "garfish/device.hpp"
#include "garfish/matrix.hpp"
#include "garfish/scheme.hpp"

namespace garfish {
namespace {

constexpr std::pair<std::string_view, Scheme> named_schemes[] = {
    {"w4a16", {WeightType::int4}},
    {"w8a16", {WeightType::int8}},
    {"w4a8", {.weight_type = WeightType::int4, .input_rounding = InputRounding::fp8_per_token}},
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

std::string_view name(DType dtype) {
  switch (dtype) {
    case DType::f32: return "f32";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::uint8: return "uint8";
    case DType::int8: return "int8";
    case DType::uint4: return "uint4";
    case DType::int4: return "int4";
    case DType::e4m3: return "e4m3";
    case DType::e2m1: return "e2m1";
    case DType::e8m0: return "e8m0";
    case DType::int32: return "int32";
  }
  return "an unknown type";
}

std::int64_t detail::count_rows(std::span<const std::int64_t> shape) {
  require(!shape.empty(), "a shape needs at least one dimension");
  for (const std::int64_t size : shape) require(size >= 0, "a shape has the negative dimension ", size);
  std::int64_t rows = 1;
  for (const std::int64_t size : shape.first(shape.size() - 1)) rows = checked_product(rows, size);
  return rows;
}

Device Device::cuda(int index) {
  detail::require(index >= 0, "the GPU index ", index, " is negative");
  Device device;
  device.cuda_index_ = index;
  return device;
}

Device Device::parse(std::string_view name) {
  constexpr std::string_view prefix = "cuda:";
  if (name == "cpu") return cpu();
  if (name == "cuda") return cuda();
  if (name.starts_with(prefix)) {
    int index = 0;
    const auto [end, error] = std::from_chars(name.begin() + prefix.size(), name.end(), index);
    if (error == std::errc{} && end == name.end()) return cuda(index);
  }
  detail::fail(ErrorCode::invalid_argument, "unknown device ", detail::quoted(name),
               "; use cpu, cuda or cuda:INDEX");
}

std::string Device::name() const {
  return is_cuda() ? detail::concat("cuda:", cuda_index_) : "cpu";
}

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

}  // namespace garfish
