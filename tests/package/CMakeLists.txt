# Garfish as other projects meet it: the examples, the installed package, the exported symbols.

get_property(examples DIRECTORY ${PROJECT_SOURCE_DIR}/examples PROPERTY BUILDSYSTEM_TARGETS)
foreach(example ${examples})
  garfish_compile_options(${example})
endforeach()
set_target_properties(linear_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)

add_test(NAME Examples.C COMMAND linear_c)
add_test(NAME Examples.Cpp COMMAND linear_cpp)
if(TARGET cuda_graph)
  garfish_gpu_test(Gpu.Examples.CudaGraph $<TARGET_FILE:cuda_graph>)
endif()

function(garfish_script_test name script)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "CMAKE_COMMAND=${CMAKE_COMMAND}")
endfunction()

set(same_tools -G ${CMAKE_GENERATOR} -DCMAKE_BUILD_TYPE=${CMAKE_BUILD_TYPE})
foreach(language C CXX)
  list(APPEND same_tools
    -DCMAKE_${language}_COMPILER=${CMAKE_${language}_COMPILER}
    -DCMAKE_${language}_COMPILER_LAUNCHER=${CMAKE_${language}_COMPILER_LAUNCHER}
    -DCMAKE_${language}_FLAGS=${CMAKE_${language}_FLAGS})
endforeach()

if(GARFISH_INSTALL)
  garfish_script_test(Package.FindPackage use_from_outside.sh find_package ${PROJECT_BINARY_DIR} ${same_tools})
endif()
# Without CUDA, so that the kernels are not compiled twice.
garfish_script_test(Package.AddSubdirectory use_from_outside.sh add_subdirectory ${PROJECT_BINARY_DIR}
  ${same_tools} -DGARFISH_CUDA=OFF -DGARFISH_WERROR=${GARFISH_WERROR})
garfish_script_test(Package.ExportsOnlyThePublicInterface check_exports.sh $<TARGET_FILE:garfish>)
garfish_script_test(Build.FailsOnSpillsAndSerializedWgmma check_ptxas_test.sh)
garfish_script_test(Build.NeverFallsBackToTheCpuUnasked choose_device_test.sh)
