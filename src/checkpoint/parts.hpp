#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "checkpoint/safetensors.hpp"
#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

// The parts of `Weights`, and the ways of getting them from tensors that several formats share.

namespace garfish::detail {

struct Part {
  ConstMatrix matrix;
  std::shared_ptr<const void> owner;

  [[nodiscard]] Part transposed() const { return {matrix.transposed(), owner}; }
};

/// Maps or makes a part each time it is called. It refers to the `TensorMap` behind it.
using PartReader = std::function<Part()>;

/// A contiguous part in `memory`.
Part part_in(const Buffer& memory, DType dtype, std::int64_t rows, std::int64_t columns);

/// The tensor's bytes as they are, in rows of equal length of which the ends may be padding.
PartReader mapped(const StoredTensor& tensor, DType dtype, std::int64_t rows, std::int64_t columns);
PartReader mapped_floats(const StoredTensor& tensor, std::int64_t rows, std::int64_t columns);

/// A transposed copy of a matrix, for codes that no strides can describe.
Part transposed_copy(const StoredTensor& tensor, DType dtype, std::int64_t rows, std::int64_t columns);

/// The same values as f32.
PartReader widened(PartReader floats);
/// A row that has one value throughout.
PartReader constant_row(float value, std::int64_t columns);

}  // namespace garfish::detail
