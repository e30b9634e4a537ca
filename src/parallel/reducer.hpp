#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "backend/executor.hpp"
#include "backend/memory.hpp"
#include "garfish/communicator.hpp"
#include "parallel/meeting.hpp"

namespace garfish::detail {

/// One rank's end of a transport. Its calls are already checked, and only `sum_nothing` has an empty y.
class Reducer {
 public:
  Reducer() = default;
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  virtual ~Reducer() = default;

  /// The call's workspace is enough for any operands with as many rows.
  virtual void forward(const Executor& executor, const Call& call) = 0;
  virtual void all_reduce(const ConstMatrix& x, const Matrix& y, Stream stream) = 0;
  /// Checks that the other ranks have nothing either. Their sum would otherwise meet this rank's next call.
  virtual void sum_nothing(const Matrix& y, Stream stream) = 0;
  /// Waits for the work on `stream`. An interrupt makes the reducer fail, and so ends its waits on the GPU.
  virtual void wait(Stream stream) = 0;
  /// What went wrong in a call that has run. Any thread may ask.
  [[nodiscard]] virtual std::optional<std::string> fault() const = 0;
};

/// What a rank asks of its communicator.
struct Request {
  Device device;
  std::int64_t max_tokens;
  std::int64_t max_outputs;
  CommunicatorOptions options;
};

std::unique_ptr<Reducer> make_host_reducer(const Group& group, const Request& request);

// Every rank calls these. They throw a `SharedError` if any rank cannot use the transport.

std::unique_ptr<Reducer> make_peer_reducer(const Meeting& meeting, const Memory& memory,
                                           const Request& request, bool with_multicast);
std::unique_ptr<Reducer> make_nccl_reducer(const Meeting& meeting, const Memory& memory,
                                           const Request& request);

/// Sums matrices whose sums are known, of one row and of more.
void self_test(Reducer& reducer, const Meeting& meeting, const Memory& memory, const Request& request);

}  // namespace garfish::detail
