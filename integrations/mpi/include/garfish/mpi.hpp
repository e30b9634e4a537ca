#pragma once

// Garfish's ranks as those of MPI. This is a header alone, so the library links no MPI, and any will do.

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "garfish/error.hpp"
#include "garfish/group.hpp"

namespace garfish {
namespace detail {

inline void check_mpi(int status, const char* action) {
  if (status == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, reason, &length);
  throw Error(ErrorCode::communication, std::string("MPI cannot ") + action + ": " + reason);
}

/// An MPI communicator of our own, so that our messages never meet the caller's.
class MpiRanks {
 public:
  MpiRanks(MPI_Comm parent, const std::vector<int>& members) {
    MPI_Group everyone = MPI_GROUP_NULL;
    MPI_Group chosen = MPI_GROUP_NULL;
    check_mpi(MPI_Comm_group(parent, &everyone), "list the ranks");
    int status = MPI_Group_incl(everyone, static_cast<int>(members.size()), members.data(), &chosen);
    MPI_Group_free(&everyone);
    check_mpi(status, "choose the ranks");
    status = MPI_Comm_create_group(parent, chosen, 0, &communicator_);
    MPI_Group_free(&chosen);
    check_mpi(status, "join the ranks");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  }

  MpiRanks(const MpiRanks&) = delete;
  MpiRanks& operator=(const MpiRanks&) = delete;

  ~MpiRanks() {
    int is_finalized = 0;
    MPI_Finalized(&is_finalized);
    if (is_finalized == 0 && !is_pending_) MPI_Comm_free(&communicator_);
  }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all, double timeout_seconds) {
    if (is_pending_) throw Error(ErrorCode::communication, "an earlier all-gather over MPI never finished");
    if (own.size() > INT_MAX) throw Error(ErrorCode::unsupported, "MPI cannot gather 2 GiB from a rank");
    // MPI cannot cancel a collective, so one that times out keeps this memory for good.
    auto* const memory = new std::vector<std::byte>(own.size() + all.size());
    std::byte* const gathered = std::ranges::copy(own, memory->data()).out;
    const auto size = static_cast<int>(own.size());
    is_pending_ = true;
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Iallgather(memory->data(), size, MPI_BYTE, gathered, size, MPI_BYTE, communicator_, &request),
        "gather");
    finish(request, std::chrono::duration<double>(timeout_seconds));
    is_pending_ = false;
    std::copy_n(gathered, all.size(), all.data());
    delete memory;
  }

 private:
  static void finish(MPI_Request& request, std::chrono::duration<double> timeout) {
    for (const auto start = std::chrono::steady_clock::now();; std::this_thread::yield()) {
      int is_done = 0;
      check_mpi(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), "gather");
      if (is_done != 0) return;
      if (std::chrono::steady_clock::now() - start > timeout)
        throw Error(ErrorCode::communication, "a rank did not answer over MPI before the time-out");
    }
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  bool is_pending_ = false;
};

}  // namespace detail

/// The group of some ranks of `parent`, in ascending order, or of all if `members` is empty. Its members call
/// this, and no other rank does.
inline Group mpi_group(MPI_Comm parent = MPI_COMM_WORLD, std::vector<int> members = {}) {
  int own = 0;
  int size = 0;
  detail::check_mpi(MPI_Comm_rank(parent, &own), "tell the rank");
  detail::check_mpi(MPI_Comm_size(parent, &size), "count the ranks");
  if (members.empty()) {
    for (int rank = 0; rank < size; ++rank) members.push_back(rank);
  }
  std::ranges::sort(members);
  const auto place = std::ranges::find(members, own);
  const auto refuse = [](int rank, const char* problem) {
    throw Error(ErrorCode::invalid_argument, "MPI rank " + std::to_string(rank) + problem);
  };
  if (members.front() < 0) refuse(members.front(), " does not exist");
  if (members.back() >= size) refuse(members.back(), " does not exist");
  if (const auto twice = std::ranges::adjacent_find(members); twice != members.end())
    refuse(*twice, " is named twice");
  if (place == members.end()) refuse(own, " is not a member of the group");

  const auto ranks = std::make_shared<detail::MpiRanks>(parent, members);
  return {.rank = static_cast<int>(place - members.begin()),
          .ranks = static_cast<int>(members.size()),
          .all_gather = [ranks](auto... arguments) { ranks->all_gather(arguments...); }};
}

}  // namespace garfish
