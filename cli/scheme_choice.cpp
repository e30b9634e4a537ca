#include "scheme_choice.hpp"

#include "terminal.hpp"

namespace garfish::cli {
namespace {

bool has_integers(const Scheme& scheme) {
  return scheme.dtype() == DType::uint4 || scheme.dtype() == DType::uint8;
}

bool has_fp8_input(const Scheme& scheme) {
  return scheme.input_rounding != InputRounding::none && scheme.input_rounding != InputRounding::nvfp4;
}

/// One integer scheme keeps the groups and zeros of another.
Scheme renamed(const Scheme& usual, const std::string& name) {
  Scheme scheme = Scheme::parse(name);
  if (has_integers(scheme) && has_integers(usual)) {
    scheme.group_size = usual.group_size;
    scheme.zero_kind = usual.zero_kind;
  }
  return scheme;
}

/// Blocks come with activations in groups, as they do in checkpoints.
void set_span(Scheme& scheme, ScaleSpan span) {
  constexpr std::int32_t block_side = 128;
  scheme.group_size = Scheme::whole_row;
  scheme.group_outputs = span == ScaleSpan::tensor ? Scheme::all_outputs : 1;
  if (span != ScaleSpan::block) return;
  scheme.group_size = scheme.group_outputs = block_side;
  if (has_fp8_input(scheme)) scheme.input_rounding = InputRounding::fp8_per_group;
}

}  // namespace

Scheme SchemeChoice::applied_to(const Scheme& usual) const {
  Scheme scheme = name ? renamed(usual, *name) : usual;
  const auto refuse_if = [&](bool misfits, std::string_view option) {
    if (!misfits) return;
    throw UsageError(
        fmt::format("{} weights have no {}", scheme.is_dense() ? "dense" : scheme.name(), option));
  };
  const bool is_fp8 = scheme.weight_type == WeightType::fp8;
  refuse_if(group_size && !has_integers(scheme) && !is_fp8, "--group-size");
  refuse_if(zero_kind && !has_integers(scheme), "--zero-kind");
  refuse_if(scale_span && !is_fp8, "--scale-per");
  refuse_if(input_rounding && !has_fp8_input(scheme), "--input-rounding");
  if (scale_span) set_span(scheme, *scale_span);
  scheme.group_size = group_size.value_or(scheme.group_size);
  scheme.zero_kind = zero_kind.value_or(scheme.zero_kind);
  scheme.input_rounding = input_rounding.value_or(scheme.input_rounding);
  return scheme;
}

}  // namespace garfish::cli
