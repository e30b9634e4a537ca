#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "garfish/experts.hpp"
#include "garfish/linear.hpp"

// Checks of the arguments of a call. Each throws, naming the argument.

namespace garfish::detail {

void check_token_count(std::int64_t tokens);
void check_route_count(std::int64_t tokens, int top_k);

void check_operands(const LayerSpec& spec, Device device, const ConstMatrix& x, const ConstMatrix& y,
                    const ForwardOptions& options);

void check_operands(const ExpertsSpec& spec, Device device, const ConstMatrix& x, const Routing& routing,
                    const ConstMatrix& y, const ExpertsForwardOptions& options);

/// Those of `choose_experts`.
void check_router_operands(const ConstMatrix& logits, const ConstMatrix& ids, const ConstMatrix& weights,
                           const ConstMatrix& choice_bias);

/// Those of `rms_norm`.
void check_norm_operands(const ConstMatrix& x, const RmsNorm& norm, const ConstMatrix& y,
                         const ConstMatrix& residual, const ConstMatrix& sum);

/// Those of `Communicator::all_reduce`.
void check_summands(Device device, const ConstMatrix& x, const ConstMatrix& y);

/// The caller's workspace may start anywhere, so there is room to align it.
std::size_t with_alignment_slack(std::size_t size);

/// The aligned start of a workspace, or null if none is needed. Throws unless it has the bytes that the call
/// needs, and those overlap no operand.
std::byte* checked_workspace(std::span<std::byte> workspace, std::size_t needed, const ConstMatrix& x,
                             const ConstMatrix& y, const ForwardOptions& options);
std::byte* checked_workspace(std::span<std::byte> workspace, std::size_t needed, const ConstMatrix& x,
                             const Routing& routing, const ConstMatrix& y,
                             const ExpertsForwardOptions& options);

}  // namespace garfish::detail
