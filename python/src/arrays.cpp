#include "arrays.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

namespace garfish::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct ElementType {
  DType dtype;
  Code code;

  [[nodiscard]] nb::dlpack::dtype in_dlpack() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bit_width(dtype)), 1};
  }
};

constexpr auto element_types = std::to_array<ElementType>({{DType::f32, Code::Float},
                                                           {DType::f16, Code::Float},
                                                           {DType::bf16, Code::Bfloat},
                                                           {DType::uint8, Code::UInt},
                                                           {DType::int8, Code::Int},
                                                           {DType::int32, Code::Int},
                                                           {DType::int64, Code::Int},
                                                           {DType::e4m3, Code::Float8_E4M3FN},
                                                           {DType::e8m0, Code::Float8_E8M0FNU}});

bool is_gpu(int device_type) {
  return device_type == nb::device::cuda::value || device_type == nb::device::cuda_managed::value;
}

/// nanobind takes arrays and capsules alike, but would not tell a GPU array's library about the stream.
nb::object ordered_before(Stream stream, nb::handle object) {
  if (PyCapsule_CheckExact(object.ptr()) || !nb::hasattr(object, "__dlpack_device__") ||
      !is_gpu(nb::cast<int>(nb::int_(object.attr("__dlpack_device__")()[0])))) {
    return nb::borrow(object);
  }
  constexpr std::uintptr_t default_stream = 1;  // In DLPack's numbering.
  return object.attr("__dlpack__")("stream"_a = stream == nullptr ? default_stream
                                                                  : reinterpret_cast<std::uintptr_t>(stream));
}

nb::ndarray<nb::ro> import_array(const char* argument, nb::handle object, Access access, Stream stream) {
  const nb::object source = ordered_before(stream, object);
  if (nb::ndarray<> writable; access == Access::write && nb::try_cast(source, writable, false)) {
    return nb::ndarray<nb::ro>(writable);
  }
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(source, array, false) || !array.is_valid()) {
    throw nb::type_error((std::string(argument) + " must be an array that DLPack can describe, which this " +
                          nb::inst_name(object).c_str() + " is not")
                             .c_str());
  }
  if (access == Access::write) refuse(std::string(argument) + " is read-only");
  return array;
}

Device device_of(const char* argument, const nb::ndarray<nb::ro>& array) {
  const int type = array.device_type();
  if (is_gpu(type)) return Device::cuda(array.device_id());
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  refuse(std::string(argument) + " is on a device that is neither the CPU nor an NVIDIA GPU");
}

DType dtype_of(const char* argument, const nb::ndarray<nb::ro>& array) {
  const auto* found = std::ranges::find(element_types, array.dtype(), &ElementType::in_dlpack);
  if (found != element_types.end()) return found->dtype;
  refuse(std::string(argument) + " has " + std::to_string(array.dtype().bits) +
         "-bit elements of a type that Garfish does not use");
}

/// The stride of a dimension with one element means nothing, and libraries put anything there.
void take_strides(const char* argument, const nb::ndarray<nb::ro>& array, Matrix& matrix) {
  if (array.size() == 0) return;
  const std::size_t last = array.ndim() - 1;
  if (matrix.columns > 1) matrix.column_stride = array.stride(last);
  std::int64_t rows = 1;
  for (std::size_t dimension = last; dimension-- > 0;) {
    if (array.shape(dimension) == 1) continue;
    if (rows == 1) matrix.row_stride = array.stride(dimension);
    if (array.stride(dimension) != rows * matrix.row_stride) {
      refuse("the rows of " + std::string(argument) + " are not evenly spaced; make it contiguous");
    }
    rows *= array.shape_ptr()[dimension];
  }
}

std::pair<int, int> dlpack_device(const Array& array) {
  if (array.device.is_cuda()) return {nb::device::cuda::value, array.device.index()};
  return {nb::device::cpu::value, 0};
}

template <class... Traits>
nb::object exported(const Array& array) {
  const std::vector<std::size_t> shape(array.shape.begin(), array.shape.end());
  const auto [device_type, device_index] = dlpack_device(array);
  return nb::ndarray<nb::array_api, Traits...>(
             const_cast<void*>(array.data), shape.size(), shape.data(), nb::find(array),
             array.strides.empty() ? nullptr : array.strides.data(),
             std::ranges::find(element_types, array.dtype, &ElementType::dtype)->in_dlpack(), device_type,
             device_index)
      .cast();
}

nb::object to_dlpack(const Array& array, const nb::kwargs& options) {
  return (array.access == Access::write ? exported(array) : exported<nb::ro>(array))
      .attr("__dlpack__")(**options);
}

nb::object to_numpy(const Array& array, const nb::object& dtype, const nb::object& copy) {
  if (array.dtype == DType::bf16 || array.device.is_cuda()) {
    throw nb::type_error(("NumPy cannot view " + describe(array.shape, array.dtype, array.device)).c_str());
  }
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::object view = numpy.attr("from_dlpack")(nb::find(array));
  return numpy.attr(copy.is(nb::bool_(true)) ? "array" : "asarray")(view, dtype);
}

}  // namespace

Borrowed::Borrowed(const char* argument, nb::handle object, Access access, Stream stream)
    : argument_(argument), array_(import_array(argument, object, access, stream)) {
  if (array_.ndim() == 0) refuse(std::string(argument) + " has no dimensions");
  matrix_ = Matrix(const_cast<void*>(array_.data()), dtype_of(argument, array_), shape(),
                   device_of(argument, array_));
  take_strides(argument, array_, matrix_);
}

Shape Borrowed::shape_with(std::int64_t columns) const {
  Shape sizes(shape().begin(), shape().end());
  sizes.back() = columns;
  return sizes;
}

void Borrowed::check_rank(std::size_t rank) const {
  if (array_.ndim() == rank) return;
  refuse(std::string(argument_) + " is " + describe(shape(), matrix_.dtype, matrix_.device) +
         " but must be " + std::to_string(rank) + "-dimensional");
}

std::span<std::byte> Borrowed::bytes_on(Device device) const {
  check_rank(1);
  const bool is_integer = matrix_.dtype == DType::uint8 || matrix_.dtype == DType::int32;
  if (!is_integer || matrix_.column_stride != 1 || matrix_.device != device) {
    refuse(std::string(argument_) + " must be a contiguous array of uint8 or int32 on " + device.name());
  }
  return {static_cast<std::byte*>(matrix_.data), array_.nbytes()};
}

ConstMatrix viewed_as(ConstMatrix bytes, DType dtype, const char* argument) {
  if (bit_width(dtype) == 4) {
    if (bytes.column_stride != 1)
      refuse("the rows of 4-bit " + std::string(argument) + " must be contiguous");
    bytes.columns *= 2;
    bytes.row_stride *= 2;
  }
  bytes.dtype = dtype;
  return bytes;
}

Array Array::allocate(DType dtype, const Shape& shape, Device device) {
  const ConstMatrix matrix(nullptr, dtype, shape);
  std::size_t size = 0;
  if (__builtin_mul_overflow(matrix.rows, matrix.columns * bit_width(dtype) / 8, &size))
    throw std::bad_alloc();
  const Buffer buffer(size, device);
  return {buffer.data(), dtype, device, shape, {}, Access::write, {buffer.owner()}};
}

Output::Output(const char* argument, const OptionalArray& out, DType dtype, const Shape& shape, Device device,
               Stream stream) {
  if (!out) {
    const nb::gil_scoped_release unlocked;
    allocated_ = Array::allocate(dtype, shape, device);
    return;
  }
  out_ = *out;
  const Borrowed& given = given_.emplace(argument, out_, Access::write, stream);
  const Matrix& y = given.matrix();
  if (!std::ranges::equal(given.shape(), shape) || y.dtype != dtype || y.device != device) {
    refuse(std::string(argument) + " is " + describe(given.shape(), y.dtype, y.device) + " but must be " +
           describe(shape, dtype, device));
  }
}

std::string describe(std::span<const std::int64_t> shape, DType dtype, Device device) {
  std::string sizes;
  for (const std::int64_t size : shape) sizes.append(sizes.empty() ? "" : ", ") += std::to_string(size);
  return "[" + sizes + "] of " + std::string(name(dtype)) + " on " + device.name();
}

void bind_arrays(nb::module_& module) {
  nb::class_<Array>(
      module, "Array",
      "A finished result, or a read-only part of weights. Any library's `from_dlpack` views it.")
      .def_prop_ro(
          "shape", [](const Array& array) { return nb::tuple(nb::cast(array.shape)); },
          nb::sig("def shape(self, /) -> tuple[int, ...]"), "The size of each dimension.")
      .def_prop_ro(
          "dtype", [](const Array& array) { return name(array.dtype); },
          "f32, f16, bf16, uint8, int8, int32 or int64.")
      .def_prop_ro(
          "device", [](const Array& array) { return array.device.name(); }, "cpu or cuda:INDEX.")
      .def("__dlpack__", &to_dlpack, nb::sig("def __dlpack__(self, **options: object) -> typing.Any"))
      .def("__dlpack_device__", &dlpack_device)
      .def("__array__", &to_numpy, "dtype"_a = nb::none(), "copy"_a = nb::none(),
           nb::sig("def __array__(self, dtype: object = None, copy: bool | None = None) -> typing.Any"))
      .def("__repr__", [](const Array& array) {
        return "<garfish.Array " + describe(array.shape, array.dtype, array.device) + ">";
      });
}

}  // namespace garfish::python
