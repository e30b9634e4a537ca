find_package(Threads REQUIRED)

# Users get one shared library that exports the public interface alone. Tests link garfish_internal, which is
# the same objects with every symbol in reach.
add_library(garfish SHARED)
add_library(garfish::garfish ALIAS garfish)
add_library(garfish_internal INTERFACE)

# garfish_objects(NAME SOURCES...): compiles part of the library, as the target garfish_NAME.
function(garfish_objects name)
  set(target garfish_${name})
  add_library(${target} OBJECT ${ARGN})
  garfish_compile_options(${target})
  garfish_precompile(${target})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_sources(garfish PRIVATE $<TARGET_OBJECTS:${target}>)
  target_link_libraries(garfish_internal INTERFACE $<TARGET_OBJECTS:${target}>)
  add_dependencies(garfish_internal ${target})
endfunction()

# garfish_link(LIBRARIES...): what those objects need, and users do not see.
function(garfish_link)
  target_link_libraries(garfish PRIVATE ${ARGN})
  target_link_libraries(garfish_internal INTERFACE ${ARGN})
endfunction()

add_subdirectory(core)
add_subdirectory(files)
add_subdirectory(weights)
add_subdirectory(checkpoint)
add_subdirectory(backend)
add_subdirectory(tuning)
add_subdirectory(cpu)
if(GARFISH_CUDA)
  add_subdirectory(cuda)
endif()
add_subdirectory(devices)
add_subdirectory(transforms)
add_subdirectory(layer)
add_subdirectory(parallel)
add_subdirectory(diagnostics)
add_subdirectory(model)
add_subdirectory(c)
garfish_link(Threads::Threads ${CMAKE_DL_LIBS})

target_include_directories(garfish PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(garfish_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(garfish_internal INTERFACE GARFISH_WITH_CUDA=$<BOOL:${GARFISH_CUDA}>)
# CMake cannot ask for a C++ standard in a project that has only enabled C.
target_compile_features(garfish INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
# Types change between minor versions, so a program that was built for another must fail to load.
set_target_properties(garfish PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINKER_LANGUAGE CXX
  LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(garfish PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
