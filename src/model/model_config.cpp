#include "files/json.hpp"
#include "garfish/checkpoint.hpp"

namespace garfish {
namespace {

detail::Json value_at(detail::Json object, std::string_view key) {
  for (std::size_t dot = key.find('.'); dot != std::string_view::npos; dot = key.find('.')) {
    object = object[key.substr(0, dot)];
    key.remove_prefix(dot + 1);
  }
  return object[key];
}

}  // namespace

bool ModelConfig::contains(std::string_view key) const {
  return value_at(*root_, key).is_present();
}

std::int64_t ModelConfig::integer(std::string_view key) const {
  return value_at(*root_, key).integer();
}

double ModelConfig::number(std::string_view key) const {
  return value_at(*root_, key).number();
}

bool ModelConfig::boolean(std::string_view key) const {
  return value_at(*root_, key).boolean();
}

std::string ModelConfig::string(std::string_view key) const {
  return value_at(*root_, key).string();
}

}  // namespace garfish
