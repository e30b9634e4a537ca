# A driver refuses the PTX of an nvcc that is newer than itself, so every GPU that exists gets machine code.
# That of a major version serves its minor ones.
set(blackwell sm_100,sm_110,sm_120)
set(beside_hopper sm_80,${blackwell},compute_80)
set(hopper_code --generate-code=arch=compute_90a,code=sm_90a)
set(portable_code "--generate-code=arch=compute_80,code=[sm_90,${beside_hopper}]")
set(common_code ${hopper_code} "--generate-code=arch=compute_80,code=[${beside_hopper}]")
# Hopper and Blackwell share this PTX, so that Hopper tests it.
set(tma_code "--generate-code=arch=compute_90,code=[sm_90,${blackwell},compute_90]")
# Blackwell has the code above in its place, and compiles this PTX only if it is asked for the portable path.
set(ampere_code "--generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80]")

# garfish_cuda_objects(NAME CODE SOURCES...)
function(garfish_cuda_objects name code)
  garfish_objects(${name} ${ARGN})
  set_target_properties(garfish_${name} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(garfish_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${code};--compress-mode=size>")
  target_include_directories(garfish_${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endfunction()

garfish_cuda_objects(cuda "${common_code}"
  all_reduce/progress.cu
  all_reduce/reduction.cu
  backend.cpp
  components.cpp
  cublas/choices.cpp
  cublas/library.cpp
  cublas/product.cpp
  cublas/settings.cpp
  dispatch/choosing.cu
  dispatch/combining.cu
  dispatch/dispatcher.cpp
  dispatch/routed_pass.cu
  dispatch/sorting.cu
  jobs.cu
  launch.cpp
  packing/packing.cu
  partition.cpp
  quantize/quantize.cu
  rows/row_kernel.cu
  rows/row_passes.cpp
  runtime.cpp
  shared_library.cpp
  tactics/cost_model.cpp
  tactics/costs.cpp
  tactics/cublas_executor.cpp
  tactics/executors.cpp
  tactics/geometry.cpp
  tactics/kernel_executor.cpp
  tactics/kernel_loader.cpp
  tactics/kernel_operands.cpp
  tactics/kernel_tactic.cpp
  tactics/routed_cost_model.cpp
  tactics/routed_executor.cpp
  tactics/routed_geometry.cpp
  tensor_map.cpp
  timing.cpp)
garfish_cuda_objects(lean_rows "${hopper_code}" rows/norm.cu rows/reordering.cu rows/token_rounding.cu)
garfish_cuda_objects(portable_tactics "${portable_code}" tactics/expanding_executor.cu tactics/plain_experts.cu)
# The quantizer must round as the CPU does.
set_source_files_properties(quantize/quantize.cu PROPERTIES COMPILE_OPTIONS -fmad=false)

# Each format's kernels are translation units of their own.
foreach(format IN LISTS GARFISH_FORMATS)
  # Its type in src/formats/ has the same name, with a capital.
  string(SUBSTRING ${format} 0 1 initial)
  string(SUBSTRING ${format} 1 -1 rest)
  string(TOUPPER ${initial} initial)
  set(type ${initial}${rest})
  set(hopper_sources kernels/hopper.cu kernels/routed/hopper.cu)
  if(format MATCHES "^(int4|fp8)$")
    list(APPEND hopper_sources kernels/fp8.cu)
  endif()
  garfish_cuda_objects(hopper_${format} "${hopper_code}" ${hopper_sources})
  garfish_cuda_objects(tma_${format} "${tma_code}" kernels/tma.cu)
  garfish_cuda_objects(portable_${format} "${portable_code}" kernels/expand.cu kernels/routed/portable.cu)
  garfish_cuda_objects(ampere_${format} "${ampere_code}" kernels/portable.cu)
  foreach(target IN ITEMS hopper tma portable ampere)
    target_compile_definitions(garfish_${target}_${format} PRIVATE GARFISH_FORMAT=${type})
  endforeach()
  list(APPEND built_types ${type})
endforeach()
list(JOIN built_types "," built_types)
set_source_files_properties(tactics/kernel_loader.cpp PROPERTIES COMPILE_DEFINITIONS
  "GARFISH_BUILT_FORMATS=${built_types}")

garfish_link(CUDA::cudart_static)
