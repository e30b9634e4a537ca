#include "checkpoint/prefix_index.hpp"

#include <algorithm>
#include <span>

namespace garfish::detail {

PrefixIndex::PrefixIndex(std::vector<Entry> entries) : entries_(std::move(entries)) {
  std::ranges::sort(entries_);
}

void PrefixIndex::find(std::string_view text, std::vector<std::size_t>& found) const {
  // Each is a run of keys with a common prefix that matches the text, and the length of that prefix.
  std::vector<std::pair<std::span<const Entry>, std::size_t>> runs{{entries_, 0}};
  while (!runs.empty()) {
    std::span<const Entry> run = runs.back().first;
    const std::size_t length = runs.back().second;
    runs.pop_back();
    for (; !run.empty() && run.front().first.size() == length; run = run.subspan(1))
      found.push_back(run.front().second);
    if (length == text.size()) continue;
    const auto follow = [&](unsigned char next) {
      const auto longer = std::ranges::equal_range(
          run, next, {}, [&](const Entry& entry) { return static_cast<unsigned char>(entry.first[length]); });
      if (!longer.empty()) runs.emplace_back(longer, length + 1);
    };
    follow(wildcard);
    if (text[length] != wildcard) follow(text[length]);
  }
}

}  // namespace garfish::detail
