#pragma once

#include <memory>
#include <string>

#include "parallel/transports.hpp"

namespace garfish::detail {

/// What copies of a communicator share.
struct Connection {
  int rank;
  int ranks;
  Request request;
  Transport transport = Transport::none;
  std::string description = "one rank";
  Buffer spare = {};  ///< Holds a sum until a residual is added to it. It has room for the largest.
  std::unique_ptr<Reducer> reducer = {};  ///< Null for one rank.
};

/// Every rank calls this. They check that they ask for the same, and take the best transport that all have.
Connection connect(const Group& group, const Request& request);

}  // namespace garfish::detail
