#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "core/errors.hpp"
#include "cuda/shared_library.hpp"
#include "garfish/device.hpp"

namespace garfish::detail {

/// The little of NCCL 2 that we use. It is declared here because building must not need NCCL's header, which
/// the CUDA toolkit lacks.
struct Nccl {
  struct Communicator;
  using UniqueId = std::array<char, 128>;
  /// `ncclConfig_t` as version 2.14 had it. Later versions give their further members defaults.
  struct Config {
    std::size_t size = sizeof(Config);
    unsigned magic = 0xCAFEBEEF;
    unsigned version = 21400;
    int blocking = 0;
  };
  static constexpr int success = 0;
  static constexpr int in_progress = 7;
  static constexpr int sum = 0;
  static constexpr int f16 = 6;
  static constexpr int bf16 = 9;

  template <class Function>
  struct Entry {
    Entry(const gpu::SharedLibrary& from, const char* name) : function(from.find<Function>(name)) {}
    auto operator()(auto... arguments) const { return function(arguments...); }

    Function* function;
  };

  gpu::SharedLibrary library{"libnccl.so.2"};
  Entry<const char*(int)> error_string{library, "ncclGetErrorString"};
  Entry<int(UniqueId*)> get_unique_id{library, "ncclGetUniqueId"};
  Entry<int(Communicator**, int, UniqueId, int, Config*)> init_rank{library, "ncclCommInitRankConfig"};
  Entry<int(Communicator*, int*)> get_async_error{library, "ncclCommGetAsyncError"};
  Entry<int(Communicator*)> abort{library, "ncclCommAbort"};
  Entry<int(Communicator*)> finalize{library, "ncclCommFinalize"};
  Entry<int(Communicator*)> destroy{library, "ncclCommDestroy"};
  Entry<int(const void*, void*, std::size_t, int, int, Communicator*, Stream)> all_reduce{library,
                                                                                          "ncclAllReduce"};

  /// Throws unless the status is success. `action` completes "NCCL cannot ...".
  void check(int status, std::string_view action) const {
    if (status != success) fail(ErrorCode::communication, "NCCL cannot ", action, ": ", error_string(status));
  }
};

/// Throws `ErrorCode::unavailable` if the library cannot be loaded.
inline const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

}  // namespace garfish::detail
