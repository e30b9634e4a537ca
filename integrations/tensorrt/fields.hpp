#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "garfish/matrix.hpp"

namespace garfish::tensorrt {

/// Engines hold these numbers.
enum class FieldType : std::int32_t { f32, f16, bf16, int8, int32, int64, text, bytes };

/// A view of a named array. One without elements counts as absent.
struct Field {
  std::string_view name;
  FieldType type = FieldType::bytes;
  const void* data = nullptr;
  std::int64_t length = 0;

  static Field text(std::string_view name, std::string_view value) {
    return of(name, FieldType::text, value);
  }
  static Field of(std::string_view name, FieldType type, std::span<const char> bytes) {
    return {name, type, bytes.data(), std::ssize(bytes)};
  }
};

/// The type of a field that holds f32, f16 or bf16.
FieldType float_field_type(DType dtype);

/// An immutable set of fields, which copies share. They lie in one block with a version and a checksum, so
/// that saving them copies nothing. A reader throws if its field is missing, or has another type or length.
class Fields {
 public:
  explicit Fields(std::span<const Field> fields);
  /// Checks and copies what `encoded` gave.
  static Fields decode(std::string_view block);

  [[nodiscard]] std::string_view encoded() const;
  [[nodiscard]] std::span<const Field> all() const;
  /// These fields with one added or replaced.
  [[nodiscard]] Fields with(const Field& field) const;

  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }
  [[nodiscard]] const Field& at(std::string_view name) const;

  /// Takes any integer type, since ONNX has only one.
  [[nodiscard]] std::int32_t integer(std::string_view name, std::optional<std::int32_t> fallback = {}) const;
  [[nodiscard]] float real(std::string_view name) const;
  [[nodiscard]] std::string_view text(std::string_view name) const;
  /// The position of the field's text among `choices`.
  [[nodiscard]] std::size_t choice(std::string_view name, std::span<const std::string_view> choices) const;
  [[nodiscard]] std::span<const std::int32_t> int32s(std::string_view name) const;
  [[nodiscard]] std::span<const std::int64_t> int64s(std::string_view name) const;

  /// A matrix of f32, f16 or bf16.
  [[nodiscard]] ConstMatrix floats(std::string_view name, std::int64_t rows, std::int64_t columns) const;
  /// A matrix of int32, or of a type of 8 bits or fewer that comes as bytes, each row starting a new one.
  [[nodiscard]] ConstMatrix matrix(std::string_view name, DType dtype, std::int64_t rows,
                                   std::int64_t columns) const;

 private:
  struct Block;

  Fields() = default;
  [[nodiscard]] const Field* find(std::string_view name) const;

  std::shared_ptr<const Block> block_;
};

}  // namespace garfish::tensorrt
