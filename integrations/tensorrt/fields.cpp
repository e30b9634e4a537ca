#include "fields.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "require.hpp"

namespace garfish::tensorrt {
namespace {

// A block is 64-bit words: the signature, the version, the fields, and a checksum of all that. A field is its
// type, the lengths of its name and its data, and then those two, each padded to whole words.
using Word = std::int64_t;
constexpr std::int64_t word_size = sizeof(Word);
constexpr std::string_view signature = "Garfish!";
constexpr Word format_version = 1;
constexpr std::int64_t largest_block = std::numeric_limits<std::int32_t>::max();  // As TensorRT counts.

struct TypeInfo {
  std::string_view name;
  int size;
};

TypeInfo info(FieldType type) {
  constexpr std::array<TypeInfo, 8> types{{{"f32", 4},
                                           {"f16", 2},
                                           {"bf16", 2},
                                           {"int8", 1},
                                           {"int32", 4},
                                           {"int64", 8},
                                           {"text", 1},
                                           {"bytes", 1}}};
  return types.at(static_cast<std::size_t>(type));
}

constexpr std::int64_t padded(std::int64_t size) {
  return (size + word_size - 1) / word_size * word_size;
}

template <class Value>
Value load(const void* data) {
  Value value;
  std::memcpy(&value, data, sizeof(value));
  return value;
}

/// Each step is invertible, so that damage within one word always shows.
Word checksum(std::string_view words) {
  std::uint64_t sum = 0;
  for (std::size_t offset = 0; offset < words.size(); offset += word_size) {
    sum = (sum ^ load<std::uint64_t>(&words[offset])) * 0x9E3779B97F4A7C15;
    sum ^= sum >> 32;
  }
  return static_cast<Word>(sum);
}

std::string encode(std::span<const Field> fields) {
  std::int64_t size = 3 * word_size;
  for (const Field& field : fields) {
    require(field.length >= 0 && field.length <= largest_block, "the field ", field.name, " has a length of ",
            field.length);
    require(field.length == 0 || field.data != nullptr, "the field ", field.name, " has no data");
    size += 3 * word_size + padded(std::ssize(field.name)) + padded(field.length * info(field.type).size);
  }
  require(size <= largest_block, "the fields fill ", size, " bytes, but an engine can hold ", largest_block,
          " for a layer");

  std::string block(signature);
  block.reserve(size);
  const auto put = [&](const void* data, std::int64_t count) {
    block.append(static_cast<const char*>(data), count).append(padded(count) - count, '\0');
  };
  const auto put_word = [&](Word word) { put(&word, word_size); };
  put_word(format_version);
  for (const Field& field : fields) {
    if (field.length == 0) continue;
    put_word(static_cast<Word>(field.type));
    put_word(std::ssize(field.name));
    put_word(field.length);
    put(field.name.data(), std::ssize(field.name));
    put(field.data, field.length * info(field.type).size);
  }
  put_word(checksum(block));
  return block;
}

void check_type(const Field& field, bool is_right, std::string_view expected) {
  require(is_right, "the field ", field.name, " holds ", info(field.type).name, " but must hold ", expected);
}

void check_length(const Field& field, std::int64_t expected) {
  require(field.length == expected, "the field ", field.name, " has ", field.length, " elements but needs ",
          expected);
}

}  // namespace

struct Fields::Block {
  explicit Block(std::string encoded) : bytes(std::move(encoded)) {
    std::string_view rest = std::string_view(bytes).substr(2 * word_size, bytes.size() - 3 * word_size);
    const auto take = [&](std::int64_t count, int element_size) {
      require(count >= 0 && count <= std::ssize(rest) / element_size, "a saved field runs past its end");
      const std::string_view taken = rest.substr(0, count * element_size);
      rest.remove_prefix(padded(std::ssize(taken)));
      return taken;
    };
    const auto take_word = [&] { return load<Word>(take(1, word_size).data()); };
    while (!rest.empty()) {
      const Word type = take_word();
      require(type >= 0 && type <= static_cast<Word>(FieldType::bytes), "a saved field has the type ", type);
      const Word name_length = take_word();
      Field field{.name = {}, .type = static_cast<FieldType>(type), .length = take_word()};
      field.name = take(name_length, 1);
      field.data = take(field.length, info(field.type).size).data();
      require(std::ranges::count(fields, field.name, &Field::name) == 0, "the field ", field.name,
              " is given twice");
      fields.push_back(field);
    }
  }

  std::string bytes;
  std::vector<Field> fields;  ///< Views of `bytes`.
};

FieldType float_field_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return FieldType::f32;
    case DType::f16: return FieldType::f16;
    case DType::bf16: return FieldType::bf16;
    default: refuse(name(dtype), " is not f32, f16 or bf16");
  }
}

Fields::Fields(std::span<const Field> fields) : block_(std::make_shared<Block>(encode(fields))) {}

Fields Fields::decode(std::string_view block) {
  require(std::ssize(block) >= 3 * word_size && block.starts_with(signature),
          "the saved state is cut short, or was not written by Garfish; build the engine again");
  const auto version = load<Word>(&block[word_size]);
  require(version == format_version, "the saved state has version ", version, ", but this library reads ",
          format_version, "; build the engine again");
  const std::string_view contents = block.substr(0, block.size() - word_size);
  require(block.size() % word_size == 0 && checksum(contents) == load<Word>(&block[contents.size()]),
          "the saved state is cut short or damaged; build the engine again");
  Fields fields;
  fields.block_ = std::make_shared<Block>(std::string(block));
  return fields;
}

std::string_view Fields::encoded() const {
  return block_->bytes;
}

std::span<const Field> Fields::all() const {
  return block_->fields;
}

Fields Fields::with(const Field& field) const {
  std::vector<Field> fields = block_->fields;
  std::erase_if(fields, [&](const Field& other) { return other.name == field.name; });
  fields.push_back(field);
  return Fields(fields);
}

const Field* Fields::find(std::string_view name) const {
  const auto found = std::ranges::find(block_->fields, name, &Field::name);
  return found != block_->fields.end() ? &*found : nullptr;
}

const Field& Fields::at(std::string_view name) const {
  const Field* field = find(name);
  if (field == nullptr) refuse("the field ", name, " is missing");
  return *field;
}

std::int32_t Fields::integer(std::string_view name, std::optional<std::int32_t> fallback) const {
  if (fallback && !has(name)) return *fallback;
  const Field& field = at(name);
  check_length(field, 1);
  if (field.type == FieldType::int8) return load<std::int8_t>(field.data);
  if (field.type == FieldType::int32) return load<std::int32_t>(field.data);
  check_type(field, field.type == FieldType::int64, "an integer");
  const auto value = load<std::int64_t>(field.data);
  require(std::in_range<std::int32_t>(value), "the field ", name, " is ", value, ", which is out of range");
  return static_cast<std::int32_t>(value);
}

float Fields::real(std::string_view name) const {
  const Field& field = at(name);
  if (field.type == FieldType::int32) return static_cast<float>(integer(name));
  check_type(field, field.type == FieldType::f32, "f32");
  check_length(field, 1);
  return load<float>(field.data);
}

std::string_view Fields::text(std::string_view name) const {
  const Field& field = at(name);
  check_type(field, field.type == FieldType::text, "text");
  std::string_view value(static_cast<const char*>(field.data), field.length);
  if (value.ends_with('\0')) value.remove_suffix(1);  // Some callers count the terminator.
  return value;
}

std::size_t Fields::choice(std::string_view name, std::span<const std::string_view> choices) const {
  const std::string_view value = text(name);
  const auto found = std::ranges::find(choices, value);
  if (found != choices.end()) return found - choices.begin();
  std::string list;
  for (const std::string_view each : choices) list.append(list.empty() ? "" : ", ").append(each);
  refuse("the field ", name, " is '", value.substr(0, 40), "' but must be one of ", list);
}

std::span<const std::int32_t> Fields::int32s(std::string_view name) const {
  const Field& field = at(name);
  check_type(field, field.type == FieldType::int32, "int32");
  return {static_cast<const std::int32_t*>(field.data), static_cast<std::size_t>(field.length)};
}

std::span<const std::int64_t> Fields::int64s(std::string_view name) const {
  const Field& field = at(name);
  check_type(field, field.type == FieldType::int64, "int64");
  return {static_cast<const std::int64_t*>(field.data), static_cast<std::size_t>(field.length)};
}

ConstMatrix Fields::floats(std::string_view name, std::int64_t rows, std::int64_t columns) const {
  const Field& field = at(name);
  check_type(field, field.type <= FieldType::bf16, "f32, f16 or bf16");
  check_length(field, rows * columns);
  constexpr std::array dtypes{DType::f32, DType::f16, DType::bf16};
  return {field.data, dtypes.at(static_cast<std::size_t>(field.type)), {rows, columns}};
}

ConstMatrix Fields::matrix(std::string_view name, DType dtype, std::int64_t rows,
                           std::int64_t columns) const {
  const Field& field = at(name);
  if (dtype == DType::int32) {
    check_type(field, field.type == FieldType::int32, "int32");
  } else {
    check_type(field, field.type == FieldType::int8 || field.type == FieldType::bytes, "int8 or bytes");
  }
  const int codes_per_element = bit_width(dtype) == 4 ? 2 : 1;
  const std::int64_t row_length = (columns + codes_per_element - 1) / codes_per_element;
  check_length(field, rows * row_length);
  return ConstMatrix(field.data, dtype, {rows, columns}).with_row_stride(row_length * codes_per_element);
}

}  // namespace garfish::tensorrt
