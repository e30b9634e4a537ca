#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "garfish/error.hpp"
#include "garfish/group.hpp"

namespace garfish::detail {

inline constexpr int max_ranks = 1024;

void check_rank(int rank, int ranks);

/// A number that no other process is likely to draw.
std::uint64_t random_id();

std::string describe_silence(int rank, double timeout_seconds);

/// Copies a rank's message, which must have this size, to its place in the result of an all-gather.
void place_message(int rank, std::span<const std::byte> message, std::size_t size, std::span<std::byte> all);

/// An error that every rank has, at the same step, so that they can go on together.
class SharedError : public Error {
 public:
  using Error::Error;
};

/// Collective steps of a group's ranks on the host. Every rank makes the same calls. If one is missing, they
/// throw `ErrorCode::communication`.
class Meeting {
 public:
  Meeting(Group group, double timeout_seconds);

  [[nodiscard]] int rank() const { return group_.rank; }
  [[nodiscard]] int ranks() const { return group_.ranks; }

  void gather(std::span<const std::byte> own, std::span<std::byte> all) const;

  template <class Value>
    requires std::is_trivially_copyable_v<Value>
  [[nodiscard]] std::vector<Value> gather(const Value& own) const {
    std::vector<Value> all(ranks());
    gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  void wait_for_all() const { static_cast<void>(gather(std::byte{})); }

  /// Runs a step on every rank and waits for all. If it fails on any, each throws a `SharedError`.
  void together(const std::function<void()>& step) const;

 private:
  Group group_;
  double timeout_seconds_;
};

}  // namespace garfish::detail
