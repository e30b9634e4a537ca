#include "communicators.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace garfish::tensorrt {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<RankSet, int>, std::shared_ptr<SharedCommunicator>> by_group_and_device;
};

Registry& registry() {
  static auto* const instance = new Registry;  // Never destroyed, since CUDA may shut down first.
  return *instance;
}

/// The communicator that this replaces is destroyed after the lock is released, since that may wait for the
/// GPU.
void put(const RankSet& group, Device device, std::shared_ptr<SharedCommunicator> communicator) {
  const std::scoped_lock lock(registry().mutex);
  registry().by_group_and_device[{group, device.index()}].swap(communicator);
}

}  // namespace

RankSet make_rank_set(std::span<const std::int32_t> group) {
  RankSet ranks(group.begin(), group.end());
  std::ranges::sort(ranks);
  require(!ranks.empty(), "the group is empty");
  require(ranks.front() >= 0, "the group has the rank ", ranks.front());
  const auto repeated = std::ranges::adjacent_find(ranks);
  if (repeated != ranks.end()) refuse("the group has the rank ", *repeated, " twice");
  return ranks;
}

SharedCommunicator::SharedCommunicator(Communicator communicator, std::unique_ptr<StreamOrder> order)
    : communicator_(std::move(communicator)), order_(std::move(order)) {}

void SharedCommunicator::forward(const Product& product, const ForwardOptions& options) {
  const std::scoped_lock lock(mutex_);
  if (order_) order_->follow_last(product.call.stream);
  communicator_.forward(product.layer, product.x, product.y, product.workspace, product.call.stream, options);
  if (order_) order_->become_last(product.call.stream);
}

void add_communicator(const RankSet& group, const Communicator& communicator,
                      std::unique_ptr<StreamOrder> order) {
  require(std::ssize(group) == communicator.ranks(), "the group is ", group,
          ", but the communicator's size is ", communicator.ranks());
  put(group, communicator.device(), std::make_shared<SharedCommunicator>(communicator, std::move(order)));
}

void remove_communicator(const RankSet& group, Device device) {
  put(group, device, nullptr);
}

std::shared_ptr<SharedCommunicator> find_communicator(const RankSet& group, Device device) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().by_group_and_device.find({group, device.index()});
  return found != registry().by_group_and_device.end() ? found->second : nullptr;
}

}  // namespace garfish::tensorrt
