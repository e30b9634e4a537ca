// Offsets, lengths and checksums would stop nearly every mutation of a binary file at the parser's door. So
// the fuzzers also take an outline in text, from which they make a file that has those right.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace garfish::fuzzing {

/// A line "== TITLE" and the text up to the next.
struct Section {
  std::string title;
  std::string text;
};

/// A line "NAME TYPE EXTENT... = VALUES".
struct Array {
  std::string name;
  std::string type;
  std::vector<std::int64_t> shape;
  std::string values;

  /// Throws if there are so many elements that the fuzzer would slow down.
  [[nodiscard]] std::int64_t count() const;
  /// Each value gives the bits of an element, as an integer in C's notation. They repeat as often as needed.
  [[nodiscard]] std::string bytes(int element_bits) const;
};

std::vector<Section> read_sections(std::string_view outline);
std::vector<Array> read_arrays(const std::string& text);

}  // namespace garfish::fuzzing
