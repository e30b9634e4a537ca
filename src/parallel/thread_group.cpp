#include <algorithm>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "core/errors.hpp"
#include "garfish/group.hpp"
#include "parallel/meeting.hpp"
#include "parallel/waiting.hpp"

namespace garfish {
namespace detail {
namespace {

using Message = std::shared_ptr<const std::vector<std::byte>>;

struct Room {
  struct Member {
    std::vector<std::pair<int, Message>> unread;  ///< With their writers, in the order of writing.
    bool has_left = false;
  };

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Member> members;
};

/// One rank's place in the room. When it goes, ranks that wait for it give up at once.
class Seat {
 public:
  Seat(std::shared_ptr<Room> room, int rank) : room_(std::move(room)), rank_(rank) {}
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;

  ~Seat() {
    const std::scoped_lock lock(room_->mutex);
    room_->members[rank_].has_left = true;
    room_->changed.notify_all();
  }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all, double timeout_seconds) const {
    const auto deadline = deadline_after(timeout_seconds);
    const Message written = std::make_shared<const std::vector<std::byte>>(own.begin(), own.end());
    std::unique_lock lock(room_->mutex);
    for (Room::Member& member : room_->members) member.unread.emplace_back(rank_, written);
    room_->changed.notify_all();

    auto& unread = room_->members[rank_].unread;
    for (int writer = 0; writer < std::ssize(room_->members); ++writer) {
      auto next = unread.end();
      const auto is_settled = [&] {
        next = std::ranges::find(unread, writer, &std::pair<int, Message>::first);
        return next != unread.end() || room_->members[writer].has_left;
      };
      while (!room_->changed.wait_for(lock, interrupt_interval, is_settled)) {
        if (std::chrono::steady_clock::now() > deadline)
          fail(ErrorCode::communication, describe_silence(writer, timeout_seconds));
        lock.unlock();
        heed_interrupts();
        lock.lock();
      }
      if (next == unread.end()) fail(ErrorCode::communication, "rank ", writer, " has left the group");
      place_message(writer, *next->second, own.size(), all);
      unread.erase(next);
    }
  }

 private:
  std::shared_ptr<Room> room_;
  int rank_;
};

}  // namespace
}  // namespace detail

std::vector<Group> Group::of_threads(int ranks) {
  detail::check_rank(0, ranks);
  const auto room = std::make_shared<detail::Room>();
  room->members.resize(ranks);
  std::vector<Group> groups;
  groups.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    groups.push_back(joined_by(
        std::bind_front(&detail::Seat::all_gather, std::make_shared<detail::Seat>(room, rank)), rank, ranks));
  }
  return groups;
}

}  // namespace garfish
