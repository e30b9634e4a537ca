#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/executor.hpp"
#include "backend/row_pass.hpp"
#include "layer/call.hpp"

namespace garfish::detail {

/// Plans how a call's x gets the form that its product takes: as it is, or through a row pass.
class RowsIn {
 public:
  RowsIn(const PackedLayout& layout, InputForm form) : layout_(layout), form_(form) {}

  [[nodiscard]] bool needs_pass(const Call& call) const;
  /// For a call that needs no pass.
  [[nodiscard]] ProductInput as_given(const Call& call) const;

  /// Bytes that a pass writes: the rows, and then their scales.
  [[nodiscard]] std::size_t size(std::int64_t tokens) const;
  /// The pass that writes `rows` rows to `room`, which has `size(rows)` bytes. That is x's number of rows, or
  /// for a routed pass the number of routes.
  [[nodiscard]] RowPass pass(const Call& call, std::byte* room, std::int64_t rows) const;

 private:
  [[nodiscard]] bool keeps_form() const { return form_.encoding == Encoding::as_given; }
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] std::int64_t columns() const;
  [[nodiscard]] bool has_group_scales() const;
  [[nodiscard]] bool has_token_scales() const;
  [[nodiscard]] std::size_t rows_size(std::int64_t tokens) const;
  [[nodiscard]] bool takes_rounded(const ConstMatrix& x, const ConstMatrix& scales) const;

  const PackedLayout& layout_;
  InputForm form_;
};

}  // namespace garfish::detail
