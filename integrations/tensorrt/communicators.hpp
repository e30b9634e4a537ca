// The communicators that the application has registered.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "garfish/communicator.hpp"
#include "layer_contract.hpp"

namespace garfish::tensorrt {

/// A job's ranks, in ascending order.
using RankSet = std::vector<std::int64_t>;

RankSet make_rank_set(std::span<const std::int32_t> group);

/// Puts calls one after another, whatever their streams.
class StreamOrder {
 public:
  virtual ~StreamOrder() = default;

  virtual void follow_last(Stream stream) = 0;
  virtual void become_last(Stream stream) = 0;
};

/// A communicator's calls must not overlap, but TensorRT may give independent layers streams of their own.
class SharedCommunicator {
 public:
  /// The CPU needs no `order`.
  SharedCommunicator(Communicator communicator, std::unique_ptr<StreamOrder> order);

  void forward(const Product& product, const ForwardOptions& options);

 private:
  Communicator communicator_;
  std::mutex mutex_;
  std::unique_ptr<StreamOrder> order_;
};

void add_communicator(const RankSet& group, const Communicator& communicator,
                      std::unique_ptr<StreamOrder> order);
void remove_communicator(const RankSet& group, Device device);
/// Null if there is none.
std::shared_ptr<SharedCommunicator> find_communicator(const RankSet& group, Device device);

}  // namespace garfish::tensorrt
