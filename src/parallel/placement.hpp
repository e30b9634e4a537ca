#pragma once

#include <functional>
#include <string>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/group.hpp"

namespace garfish::detail {

/// Ranks as threads of this process, each with hardware of its own.
class Placement {
 public:
  /// A GPU each, from `first` on, if there are enough; otherwise a partition each of that one. On the CPU the
  /// ranks share its threads.
  Placement(Device first, int ranks);

  /// Such as "4 partitions of cuda:0, with 32 multiprocessors each".
  [[nodiscard]] const std::string& description() const { return description_; }

  /// Runs `work` as every rank, waits for all, and throws what the first to fail threw.
  void run(const std::function<void(const Group& group, Device device)>& work) const;

 private:
  struct Place {
    Device device;
    std::function<void()> enter = [] {};
  };

  std::vector<Place> places_;
  std::string description_;
};

}  // namespace garfish::detail
