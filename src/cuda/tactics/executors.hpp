#pragma once

#include "backend/tactics.hpp"
#include "cuda/runtime.hpp"

// The tactics of a layer on the current GPU, as `Tactics` asks for them. The properties outlive them.

namespace garfish::detail::gpu {

Executors list_executors(const GpuProperties& gpu, const PackedLayout& layout, const LinearOptions& options);

void search_executors(const GpuProperties& gpu, const PackedLayout& layout, const LinearOptions& options,
                      std::int64_t tokens, Contest& contest);

std::unique_ptr<const Executor> restore_executor(const GpuProperties& gpu, const PackedLayout& layout,
                                                 const LinearOptions& options, std::int64_t tokens,
                                                 const std::string& name);

}  // namespace garfish::detail::gpu
