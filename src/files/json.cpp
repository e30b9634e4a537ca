#include "files/json.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

namespace garfish::detail {
namespace {

/// Refuses bad syntax, deep nesting and repeated keys. The parser's own callback could do that, but takes
/// quadratic time over an object of objects, such as a safetensors header.
class Screen final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit Screen(const Path& file) : file_(shown(file)) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_array(std::size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }

  bool start_object(std::size_t /*size*/) override {
    if (keys_.size() == max_json_depth) {
      fail(ErrorCode::unsupported, file_, " nests JSON more than ", max_json_depth, " deep");
    }
    keys_.emplace_back();
    return true;
  }

  bool key(string_t& name) override {
    if (keys_.back().insert(name).second) return true;
    fail(ErrorCode::invalid_file, file_, " has the key ", detail::quoted(name), " twice");
  }

  bool end_object() override {
    keys_.pop_back();
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The text between the exception's number and its echo of the input, which may be binary.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find("] ") + 2);
    fail(ErrorCode::invalid_file, file_,
         " is not valid UTF-8 JSON: ", detail::quoted(reason.substr(0, reason.find("; last read"))));
  }

 private:
  std::string file_;
  std::vector<std::set<std::string>> keys_;
};

/// Python writes numbers that are not finite as bare words, which JSON lacks. This respells them as
/// transformers 5 does.
std::string with_floats_spelled(std::string_view text) {
  constexpr auto words = std::to_array<std::string_view>({"NaN", "Infinity", "-Infinity"});
  std::string result;
  bool is_in_string = false;
  while (!text.empty()) {
    const auto* word = std::ranges::find_if(words, [&](auto start) { return text.starts_with(start); });
    if (!is_in_string && word != words.end()) {
      result += concat(R"({"__float__":")", *word, R"("})");
      text.remove_prefix(word->size());
      continue;
    }
    if (text.front() == '"') is_in_string = !is_in_string;
    const std::string_view character = text.substr(0, text.front() == '\\' ? 2 : 1);
    result += character;
    text.remove_prefix(character.size());
  }
  return result;
}

}  // namespace

struct Json::Document {
  Path file;
  nlohmann::json root;
};

Json Json::parse(std::string_view text, const Path& file) {
  Screen screen(file);
  nlohmann::json::sax_parse(text, &screen);
  Json json;
  json.document_ = std::make_shared<const Document>(Document{file, nlohmann::json::parse(text)});
  json.value_ = &json.document_->root;
  if (!json.value_->is_object()) fail(ErrorCode::invalid_file, shown(file), " does not hold a JSON object");
  return json;
}

Json Json::read(const Path& file) {
  const File opened = File::open(file);
  if (opened.size() > max_json_bytes) {
    fail(ErrorCode::unsupported, shown(file), " is longer than the limit of ", max_json_bytes, " bytes");
  }
  return parse(with_floats_spelled(opened.read(0, opened.size())), file);
}

Json Json::child(const nlohmann::json* value, std::string_view key) const {
  Json json;
  json.document_ = document_;
  json.value_ = value != nullptr && !value->is_null() ? value : nullptr;
  json.place_ = concat(place_, place_.empty() ? "" : ".", key);
  return json;
}

void Json::reject(ErrorCode code, std::string_view complaint) const {
  fail(code, shown(document_->file), ": ", detail::quoted(place_), " ", complaint);
}

void Json::expect(bool has_type, std::string_view type) const {
  if (!has_type) reject(ErrorCode::invalid_file, is_present() ? concat("must be ", type) : "is missing");
}

Json Json::own_member(std::string_view key) const {
  if (!is_present()) return child(nullptr, key);
  expect(value_->is_object(), "an object");
  const auto member = value_->find(std::string(key));
  return child(member == value_->end() ? nullptr : &*member, key);
}

Json Json::operator[](std::string_view key) const {
  for (const Json* object = this; object != nullptr; object = object->backing_.get()) {
    if (Json member = object->own_member(key); member.is_present()) return member;
  }
  return child(nullptr, key);
}

Json Json::backed_by(const Json& other) const {
  Json json = *this;
  json.backing_ = std::make_shared<const Json>(other);
  return json;
}

Json Json::first_of(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Json member = (*this)[key]; member.is_present()) return member;
  }
  return (*this)[*keys.begin()];
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  std::vector<std::pair<std::string, Json>> result;
  if (!is_present()) return result;
  expect(value_->is_object(), "an object");
  for (const auto& member : value_->items()) {
    result.emplace_back(member.key(), child(&member.value(), member.key()));
  }
  return result;
}

std::vector<Json> Json::elements() const {
  std::vector<Json> result;
  if (!is_present()) return result;
  expect(value_->is_array(), "a list");
  if (value_->size() > max_json_list) {
    reject(ErrorCode::unsupported, concat("has more than ", max_json_list, " elements"));
  }
  for (const nlohmann::json& element : *value_) result.push_back(child(&element, concat(result.size())));
  return result;
}

bool Json::is_string() const {
  return is_present() && value_->is_string();
}

std::string Json::string() const {
  expect(is_string(), "a string");
  return value_->get<std::string>();
}

bool Json::is_integer() const {
  constexpr std::uint64_t greatest = std::numeric_limits<std::int64_t>::max();
  return is_present() && value_->is_number_integer() &&
         (!value_->is_number_unsigned() || value_->get<std::uint64_t>() <= greatest);
}

std::int64_t Json::integer() const {
  expect(is_integer(), "an integer below 2^63, without quotes or a point");
  return value_->get<std::int64_t>();
}

double Json::number() const {
  expect(is_present() && value_->is_number(), "a finite number, without quotes");
  return value_->get<double>();
}

bool Json::boolean() const {
  expect(is_present() && value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

bool Json::boolean_or(bool fallback) const {
  return is_present() ? boolean() : fallback;
}

std::string Json::choice_or(std::string_view fallback) const {
  return is_present() ? choice() : std::string(fallback);
}

std::string Json::choice() const {
  if (is_present() && value_->is_boolean()) return value_->get<bool>() ? "true" : "false";
  std::string text = string();
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

std::string json_string(const std::string& text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    fail(ErrorCode::invalid_argument, detail::quoted(text), " is not valid UTF-8");
  }
}

}  // namespace garfish::detail
