#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

// GPU memory that one process lends to others, by CUDA's IPC.
//
// The lender must not free it while a borrower has it mapped. Ranks end their communicators at times of their
// own and cannot meet for that, so a borrower writes a receipt once it has unmapped the memory. Receipts go
// to a page that the lender never frees, since they would otherwise need receipts of their own.

namespace garfish::detail {

/// An IPC handle exposes whole pages of this size, so memory that is lent must not share one with anything
/// else.
inline constexpr std::size_t ipc_page_bytes = std::size_t{2} << 20;

/// What a borrower has to be told.
struct LoanTerms {
  cudaIpcMemHandle_t memory;
  cudaIpcMemHandle_t receipts;
  std::uint64_t number;  ///< Among the lender's loans, from 1. A receipt is this number.
};

class Loan {
 public:
  /// `memory` is a whole allocation on `device`, which is current. `borrowers` are ranks.
  Loan(int device, std::shared_ptr<std::byte> memory, std::vector<int> borrowers);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  /// Waits a moment for the receipts. If one is late, the memory is kept until a later loan starts or ends.
  ~Loan();

  [[nodiscard]] const LoanTerms& terms() const { return terms_; }
  /// Expects no receipts, for when it is known that nobody has the memory mapped.
  void forgive() { borrowers_.clear(); }

 private:
  int device_;
  std::shared_ptr<std::byte> memory_;
  std::vector<int> borrowers_;
  LoanTerms terms_{};
};

/// Maps the memory on `device`, which is current, until the last copy of the result goes.
std::shared_ptr<std::byte> borrow(int device, int own_rank, const LoanTerms& terms);

}  // namespace garfish::detail
