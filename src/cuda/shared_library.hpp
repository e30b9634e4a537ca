#pragma once

namespace garfish::detail::gpu {

/// A library opened at run time, so that Garfish starts on machines without it. A copy that the process has
/// loaded already is the one used. It is never closed.
class SharedLibrary {
 public:
  /// Throws `ErrorCode::unavailable` with the loader's reason.
  explicit SharedLibrary(const char* file_name);

  template <class Function>
  [[nodiscard]] Function* find(const char* name) const {
    return reinterpret_cast<Function*>(find_address(name));
  }

 private:
  [[nodiscard]] void* find_address(const char* name) const;

  void* handle_;
};

}  // namespace garfish::detail::gpu
