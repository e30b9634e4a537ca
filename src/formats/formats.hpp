#pragma once

#include "formats/fp4.hpp"
#include "formats/integer.hpp"
#include "formats/row_major.hpp"
#include "garfish/scheme.hpp"

namespace garfish::detail {

template <class Format, class... Others>
struct FormatList {
  static constexpr bool has(WeightType type) {
    return ((type == Format::type) || ... || (type == Others::type));
  }

  template <class Function>
  static constexpr decltype(auto) visit(WeightType type, const Function& function) {
    if constexpr (sizeof...(Others) > 0) {
      if (type != Format::type) return FormatList<Others...>::visit(type, function);
    }
    return function(Format{});
  }
};

/// The formats whose weights lie in tiles, in the order of register fragments.
using TiledFormats = FormatList<Int4, Int8, Nvfp4, Mxfp4>;

/// The type whose format holds such weights.
constexpr WeightType stored_type(WeightType type) {
  return type == WeightType::int4_fast ? WeightType::int4 : type;
}

constexpr bool is_tiled(const Scheme& scheme) {
  return TiledFormats::has(stored_type(scheme.weight_type));
}

/// Calls `function` with a value of a tiled format's type.
template <class Function>
constexpr decltype(auto) with_format(WeightType type, const Function& function) {
  return TiledFormats::visit(stored_type(type), function);
}

constexpr bool has_integer_codes(const Scheme& scheme) {
  return is_tiled(scheme) &&
         with_format(scheme.weight_type, []<class Format>(Format) { return is_integer<Format>; });
}

}  // namespace garfish::detail
