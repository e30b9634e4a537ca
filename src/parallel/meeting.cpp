#include "parallel/meeting.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>
#include <random>
#include <string_view>
#include <utility>

#include "core/errors.hpp"

namespace garfish::detail {
namespace {

struct Outcome {
  ErrorCode code = ErrorCode::internal;
  bool has_failed = false;
  std::array<char, 507> message = {};

  static Outcome failure(ErrorCode code, std::string_view text) {
    Outcome outcome{code, true};
    text.copy(outcome.message.data(), outcome.message.size());
    return outcome;
  }

  [[nodiscard]] std::string_view text() const {
    return {message.data(), strnlen(message.data(), message.size())};
  }
};

Outcome attempt(const std::function<void()>& step) {
  try {
    step();
    return {};
  } catch (const Error& error) {
    if (error.code() == ErrorCode::interrupted) throw;  // Telling the others would be one more wait.
    return Outcome::failure(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return Outcome::failure(ErrorCode::out_of_memory, "out of host memory");
  }
}

}  // namespace

void check_rank(int rank, int ranks) {
  require(ranks >= 1 && ranks <= max_ranks, "a group has ", ranks, " ranks but must have from 1 to ",
          max_ranks);
  require(rank >= 0 && rank < ranks, "the rank is ", rank, " but must be from 0 to ", ranks - 1);
}

std::uint64_t random_id() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

std::string describe_silence(int rank, double timeout_seconds) {
  return concat("rank ", rank, " did not answer within ", std::llround(timeout_seconds * 1000), " ms");
}

void place_message(int rank, std::span<const std::byte> message, std::size_t size, std::span<std::byte> all) {
  if (message.size() != size)
    fail(ErrorCode::communication, "rank ", rank, " gave ", message.size(), " bytes to an all-gather of ",
         size);
  require(all.size() >= (rank + 1) * size, "the result of an all-gather is too small for rank ", rank);
  std::ranges::copy(message, all.subspan(rank * size).begin());
}

Meeting::Meeting(Group group, double timeout_seconds)
    : group_(std::move(group)), timeout_seconds_(timeout_seconds) {
  check_rank(rank(), ranks());
  require(ranks() == 1 || group_.all_gather, "a group of ", ranks(), " ranks needs an all_gather");
}

void Meeting::gather(std::span<const std::byte> own, std::span<std::byte> all) const {
  if (ranks() == 1) {
    std::ranges::copy(own, all.begin());
    return;
  }
  try {
    group_.all_gather(own, all, timeout_seconds_);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    fail(ErrorCode::communication, "the group's all_gather failed: ", error.what());
  }
}

void Meeting::together(const std::function<void()>& step) const {
  const std::vector<Outcome> outcomes = gather(attempt(step));
  const auto failed = std::ranges::find(outcomes, true, &Outcome::has_failed);
  if (failed == outcomes.end()) return;
  throw SharedError(failed->code, concat("on rank ", failed - outcomes.begin(), ", ", failed->text()));
}

}  // namespace garfish::detail

garfish::Group garfish::Group::joined_by(AllGather all_gather, int rank, int ranks) {
  return {rank, ranks,
          [all_gather = std::move(all_gather), is_out_of_step = std::make_shared<std::atomic<bool>>()](
              std::span<const std::byte> own, std::span<std::byte> all, double timeout_seconds) {
            if (is_out_of_step->exchange(true)) {
              detail::fail(ErrorCode::communication,
                           "an earlier all-gather of this group never finished; make a new group");
            }
            all_gather(own, all, timeout_seconds);
            *is_out_of_step = false;
          }};
}
