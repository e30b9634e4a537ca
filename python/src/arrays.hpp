#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "bindings.hpp"
#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

namespace garfish::python {

using Shape = std::vector<std::int64_t>;
using Owners = std::vector<std::shared_ptr<const void>>;

/// An argument that should be an array. Any object is let in, so that the error can name the argument.
class ArrayLike : public nb::object {
 public:
  NB_OBJECT_DEFAULT(ArrayLike, object, "garfish._protocols.SupportsDLPack", is_anything)

 private:
  static bool is_anything(PyObject* /*object*/) { return true; }
};

using OptionalArray = std::optional<ArrayLike>;

enum class Access { read, write };

/// A caller's array, and the matrix whose rows are all its dimensions but the last. Copies keep its memory
/// alive, and may be made and destroyed without the GIL.
class Borrowed {
 public:
  /// The array's library puts its unfinished work ahead of whatever follows on `stream`.
  Borrowed(const char* argument, nb::handle object, Access access = Access::read, Stream stream = nullptr);

  [[nodiscard]] const Matrix& matrix() const { return matrix_; }
  [[nodiscard]] std::span<const std::int64_t> shape() const { return {array_.shape_ptr(), array_.ndim()}; }
  /// The same with another last dimension.
  [[nodiscard]] Shape shape_with(std::int64_t columns) const;
  /// Throws unless the array has so many dimensions.
  void check_rank(std::size_t rank) const;
  /// The memory of a contiguous array of integers on `device`.
  [[nodiscard]] std::span<std::byte> bytes_on(Device device) const;

 private:
  const char* argument_;
  nb::ndarray<nb::ro> array_;
  Matrix matrix_;
};

/// Few array libraries have 4-bit types or small floats, so those come as bytes.
ConstMatrix viewed_as(ConstMatrix bytes, DType dtype, const char* argument);

/// Memory that Garfish hands to Python.
struct Array {
  const void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  Shape shape;
  Shape strides;  ///< Empty if contiguous.
  Access access = Access::read;
  Owners owners;

  /// Contiguous, writable and uninitialized.
  static Array allocate(DType dtype, const Shape& shape, Device device);
  /// The matrix of an array that `allocate` made.
  [[nodiscard]] Matrix matrix() const { return {const_cast<void*>(data), dtype, shape, device}; }
};

/// Where a call puts its result: an argument such as `out`, which must have this form, or else a new Array.
class Output {
 public:
  Output(const char* argument, const OptionalArray& out, DType dtype, const Shape& shape, Device device,
         Stream stream);

  [[nodiscard]] bool is_given() const { return given_.has_value(); }
  [[nodiscard]] Matrix matrix() const { return given_ ? given_->matrix() : allocated_.matrix(); }
  [[nodiscard]] nb::object to_python() const { return given_ ? nb::borrow(out_) : nb::cast(allocated_); }

 private:
  nb::handle out_;
  std::optional<Borrowed> given_;
  Array allocated_;
};

/// Such as "[4, 256] of bf16 on cpu".
std::string describe(std::span<const std::int64_t> shape, DType dtype, Device device);

}  // namespace garfish::python
