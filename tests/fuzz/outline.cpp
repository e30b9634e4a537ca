#include "outline.hpp"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "core/errors.hpp"

namespace garfish::fuzzing {

std::int64_t Array::count() const {
  constexpr std::int64_t most = 1 << 14;
  std::int64_t product = 1;
  for (const std::int64_t extent : shape) {
    detail::require(extent >= 0 && !__builtin_mul_overflow(product, extent, &product) && product <= most,
                    "the outline has an array that is too large");
  }
  return product;
}

std::string Array::bytes(int element_bits) const {
  std::string pattern;
  std::istringstream words(values);
  for (std::string word; words >> word;) {
    const std::uint64_t bits = std::strtoull(word.c_str(), nullptr, 0);
    pattern.append(reinterpret_cast<const char*>(&bits), std::max(element_bits / 8, 1));
  }
  const auto size = static_cast<std::size_t>((count() * element_bits + 7) / 8);
  while (!pattern.empty() && pattern.size() < size) pattern += pattern;
  pattern.resize(size);
  return pattern;
}

std::vector<Section> read_sections(std::string_view outline) {
  constexpr std::string_view marker = "== ";
  std::vector<Section> sections;
  std::istringstream lines{std::string(outline)};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(marker)) {
      sections.push_back({line.substr(marker.size()), ""});
    } else if (!sections.empty()) {
      sections.back().text += line + '\n';
    }
  }
  return sections;
}

std::vector<Array> read_arrays(const std::string& text) {
  constexpr std::string_view separator = " = ";
  std::vector<Array> arrays;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t split = line.find(separator);
    std::istringstream words(line.substr(0, split));
    Array array;
    if (!(words >> array.name >> array.type)) continue;
    for (std::int64_t extent = 0; words >> extent;) array.shape.push_back(extent);
    if (split != std::string::npos) array.values = line.substr(split + separator.size());
    arrays.push_back(std::move(array));
  }
  return arrays;
}

}  // namespace garfish::fuzzing
