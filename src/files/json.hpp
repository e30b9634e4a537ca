#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "files/file.hpp"

namespace garfish::detail {

/// The longest config, index or safetensors header. The reference safetensors reader has the same limit.
inline constexpr std::int64_t max_json_bytes = 100'000'000;
inline constexpr std::size_t max_json_depth = 64;
/// The longest list that is interpreted, such as a config's targets.
inline constexpr std::size_t max_json_list = 100'000;

/// A value in a JSON file that knows its place, so that asking for the wrong type gives a useful error.
/// A null counts as absent, and so does every member of an absent value.
class Json {
 public:
  Json() = default;
  /// Parses an object. A key that occurs twice is an error.
  static Json parse(std::string_view text, const Path& file);
  static Json read(const Path& file);

  [[nodiscard]] bool is_present() const { return value_ != nullptr; }
  [[nodiscard]] Json operator[](std::string_view key) const;
  /// The member with the first of these spellings that is present, or else the absent one with the first.
  [[nodiscard]] Json first_of(std::initializer_list<std::string_view> keys) const;
  /// This object, whose `[]` and `first_of` take from `other` the members that it lacks.
  [[nodiscard]] Json backed_by(const Json& other) const;
  [[nodiscard]] std::vector<std::pair<std::string, Json>> members() const;
  [[nodiscard]] std::vector<Json> elements() const;

  [[nodiscard]] std::string string() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] bool is_string() const;
  [[nodiscard]] bool is_integer() const;
  [[nodiscard]] bool boolean_or(bool fallback) const;
  /// One of a fixed set of choices, in lower case: a string, or "true" or "false".
  [[nodiscard]] std::string choice() const;
  [[nodiscard]] std::string choice_or(std::string_view fallback) const;
  /// The value itself, which must be present.
  [[nodiscard]] const nlohmann::json& raw() const { return *value_; }

  /// Throws "'FILE': 'KEY.KEY' COMPLAINT".
  [[noreturn]] void reject(ErrorCode code, std::string_view complaint) const;

 private:
  struct Document;

  [[nodiscard]] Json child(const nlohmann::json* value, std::string_view key) const;
  [[nodiscard]] Json own_member(std::string_view key) const;
  void expect(bool has_type, std::string_view type) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string place_;
  std::shared_ptr<const Json> backing_;
};

/// `text` as a JSON string literal.
std::string json_string(const std::string& text);

}  // namespace garfish::detail
