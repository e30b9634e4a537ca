# sm_80 code and compute_80 PTX serve every GPU from Ampere on; sm_90a code serves Hopper alone.
set(portable_architectures 80)
set(hopper_architectures 90a-real)

# garfish_cuda_objects(NAME ARCHITECTURES SOURCES...)
function(garfish_cuda_objects name architectures)
  garfish_objects(${name} ${ARGN})
  set_target_properties(garfish_${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(garfish_${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endfunction()

garfish_cuda_objects(cuda "${portable_architectures};${hopper_architectures}"
  all_reduce/progress.cu
  all_reduce/reduction.cu
  backend.cpp
  components.cpp
  cublas/library.cpp
  cublas/product.cpp
  cublas/settings.cpp
  input/aligned_rows.cu
  input/input_stage.cpp
  input/staging.cu
  jobs.cu
  launch.cpp
  partition.cpp
  quantize/quantize.cu
  runtime.cpp
  shared_library.cpp
  tactics/cost_model.cpp
  tactics/cublas_executor.cpp
  tactics/executors.cpp
  tactics/geometry.cpp
  tactics/kernel_executor.cpp
  tactics/kernel_loader.cpp
  tensor_map.cpp
  timing.cpp)
garfish_cuda_objects(lean_staging "${hopper_architectures}" input/reordering.cu input/token_rounding.cu)
garfish_cuda_objects(expanding "${portable_architectures}" tactics/expanding_executor.cu)
# The quantizer must round as the CPU does.
set_source_files_properties(quantize/quantize.cu PROPERTIES COMPILE_OPTIONS -fmad=false)

# Each format's kernels are translation units of their own. The portable ones have no Hopper code, so an H100
# runs them from their PTX, as later GPUs do.
foreach(format IN LISTS GARFISH_FORMATS)
  # Its type in src/formats/ has the same name, with a capital.
  string(SUBSTRING ${format} 0 1 initial)
  string(SUBSTRING ${format} 1 -1 rest)
  string(TOUPPER ${initial} initial)
  set(type ${initial}${rest})
  foreach(target IN ITEMS hopper portable)
    garfish_cuda_objects(${target}_${format} "${${target}_architectures}" kernels/${target}.cu)
    target_compile_definitions(garfish_${target}_${format} PRIVATE GARFISH_FORMAT=${type})
  endforeach()
  if(format MATCHES "^(int4|fp8)$")
    garfish_cuda_objects(fp8_inputs_${format} "${hopper_architectures}" kernels/fp8.cu)
    target_compile_definitions(garfish_fp8_inputs_${format} PRIVATE GARFISH_FORMAT=${type})
  endif()
  list(APPEND built_types ${type})
endforeach()
list(JOIN built_types "," built_types)
set_source_files_properties(tactics/kernel_loader.cpp PROPERTIES COMPILE_DEFINITIONS
  "GARFISH_BUILT_FORMATS=${built_types}")

garfish_link(CUDA::cudart_static)
