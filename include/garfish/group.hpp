#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "garfish/export.h"

namespace garfish {

/// The ranks that share a layer, as one of them sees it. They may be any subset of a job's processes or
/// threads, numbered from 0. `garfish/mpi.hpp` makes a group of an MPI communicator.
struct GARFISH_API Group {
  /// Fills `all` with every rank's `own`, which are of one size, in the order of the ranks. It should throw
  /// if that takes longer than the time-out, and from then on.
  using AllGather =
      std::function<void(std::span<const std::byte> own, std::span<std::byte> all, double timeout_seconds)>;

  int rank = 0;
  int ranks = 1;
  AllGather all_gather = {};  ///< One rank needs none.

  /// A group over `all_gather` that refuses all further use once that has thrown, since a late message could
  /// be mistaken for a new one. The groups below do the same.
  static Group joined_by(AllGather all_gather, int rank, int ranks);

  /// Ranks that meet through files in a folder, which is made if need be. It serves one group at a time, and
  /// other users must not be able to write to it. What an earlier group left there does no harm.
  static Group in_directory(const std::filesystem::path& folder, int rank, int ranks);

  /// Every rank of a group whose members are threads of this process.
  static std::vector<Group> of_threads(int ranks);
};

}  // namespace garfish
