#pragma once

namespace garfish::detail {

/// The base of abstract classes. A copy through one would lose the derived part, so there are none.
class Interface {
 public:
  Interface() = default;
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface() = default;
};

}  // namespace garfish::detail
