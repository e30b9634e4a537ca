#include "cuda/shared_library.hpp"

#include <dlfcn.h>

#include "core/errors.hpp"

namespace garfish::detail::gpu {

SharedLibrary::SharedLibrary(const char* file_name) : handle_(dlopen(file_name, RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail(ErrorCode::unavailable, dlerror());
}

void* SharedLibrary::find_address(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(ErrorCode::unavailable, dlerror());
  return address;
}

}  // namespace garfish::detail::gpu
