// A group that talks through files.
//
// Each rank draws an address, and a message is a file that is named for its reader's address, its round and
// its writer. So nothing that an earlier group left is ever read as a message. Readers remove what they read.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "files/file.hpp"
#include "garfish/group.hpp"
#include "parallel/meeting.hpp"
#include "parallel/waiting.hpp"

namespace garfish {
namespace detail {
namespace {

void make_private_folder(const Path& folder) {
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail_io("create", folder);
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0) fail_io("read", folder);
  require(S_ISDIR(status.st_mode), shown(folder), " is not a folder");
  require(status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0,
          "other users can write to ", shown(folder), "; give the group a folder of your own");
}

class Directory {
 public:
  Directory(const Path& folder, int rank, int ranks) : folder_(folder), rank_(rank), addresses_(ranks) {
    make_private_folder(folder);
  }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all, double timeout_seconds) {
    if (round_ == 0) learn_addresses(timeout_seconds);
    for (const std::string& reader : addresses_)
      write(message(reader, rank_), {reinterpret_cast<const char*>(own.data()), own.size()});
    finish_round(timeout_seconds, [&](int writer) {
      const std::optional<std::string> bytes = take(message(address_, writer));
      if (bytes) place_message(writer, std::as_bytes(std::span(*bytes)), own.size(), all);
      return bytes.has_value();
    });
  }

 private:
  /// Each rank posts its address in a file, but that file may be left from an earlier group. So a rank sends
  /// its own address to every posted one that it sees, and trusts only the addresses that it is sent.
  void learn_addresses(double timeout_seconds) {
    const auto posted = [this](int rank) { return folder_ / concat("rank-", rank); };
    const auto greet = [this](int rank, const std::optional<std::string>& address) {
      const bool is_address = address && !address->empty() && address->size() <= 20 &&
                              address->find_first_not_of("0123456789") == std::string::npos;
      if (!is_address || *address == addresses_[rank]) return;
      if (!addresses_[rank].empty()) take(message(addresses_[rank], rank_));
      addresses_[rank] = *address;
      write(message(*address, rank_), address_);
    };
    write(posted(rank_), address_);
    finish_round(timeout_seconds, [&](int rank) {
      const std::optional<std::string> greeting = take(message(address_, rank));
      greet(rank, greeting ? greeting : read(posted(rank)));
      return greeting.has_value();
    });
    take(posted(rank_));
  }

  /// Polls until `hear` has returned true for every rank.
  void finish_round(double timeout_seconds, const std::function<bool(int rank)>& hear) {
    std::vector<int> unheard;
    unheard.reserve(addresses_.size());
    for (int rank = 0; rank < std::ssize(addresses_); ++rank) unheard.push_back(rank);
    const auto has_heard_all = [&] {
      std::erase_if(unheard, hear);
      return unheard.empty();
    };
    if (!poll_until(deadline_after(timeout_seconds), has_heard_all)) {
      const int silent = unheard.front() != rank_ ? unheard.front() : unheard.back();
      fail(ErrorCode::communication, describe_silence(silent, timeout_seconds));
    }
    ++round_;
  }

  [[nodiscard]] Path message(const std::string& reader, int writer) const {
    return folder_ / concat("to-", reader, "-round-", round_, "-from-", writer);
  }

  /// The file appears whole, or not at all.
  void write(const Path& path, std::string_view bytes) const {
    const Path draft = folder_ / concat("draft-", address_);
    std::ofstream file(draft, std::ios::binary);
    file << bytes;
    file.close();
    if (!file || std::rename(draft.c_str(), path.c_str()) != 0) fail_io("write", path);
  }

  static std::optional<std::string> read(const Path& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

  static std::optional<std::string> take(const Path& path) {
    std::optional<std::string> bytes = read(path);
    if (bytes) unlink(path.c_str());
    return bytes;
  }

  Path folder_;
  int rank_;
  std::string address_ = std::to_string(random_id());
  std::vector<std::string> addresses_;
  std::int64_t round_ = 0;
};

}  // namespace
}  // namespace detail

Group Group::in_directory(const std::filesystem::path& folder, int rank, int ranks) {
  detail::check_rank(rank, ranks);
  return joined_by(std::bind_front(&detail::Directory::all_gather,
                                   std::make_shared<detail::Directory>(folder, rank, ranks)),
                   rank, ranks);
}

}  // namespace garfish
