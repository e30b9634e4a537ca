find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3.1 CONFIG REQUIRED)

# The build folder holds the package as the wheel does, so that tests can import it from there.
set(package ${CMAKE_CURRENT_BINARY_DIR}/garfish)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/garfish garfish/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/garfish/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

nanobind_add_module(garfish_extension STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN garfish
  src/arrays.cpp
  src/calls.cpp
  src/checkpoint.cpp
  src/communicator.cpp
  src/expert_weights.cpp
  src/experts.cpp
  src/gate.cpp
  src/interpreter.cpp
  src/linear.cpp
  src/model.cpp
  src/module.cpp
  src/packing.cpp
  src/quantizer.cpp
  src/scheme.cpp
  src/tuning.cpp
  src/verification.cpp
  src/weights.cpp)
garfish_compile_options(garfish_extension)
set_target_properties(garfish_extension PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_link_libraries(garfish_extension PRIVATE garfish)

nanobind_add_stub(garfish_python MODULE garfish._core OUTPUT ${package}/_core.pyi INCLUDE_PRIVATE
  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS garfish_extension)

if(TARGET garfish_program)
  nanobind_add_module(garfish_program_extension STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN garfish
    ${PROJECT_SOURCE_DIR}/cli/python_module.cpp)
  garfish_compile_options(garfish_program_extension)
  set_target_properties(garfish_program_extension PROPERTIES
    OUTPUT_NAME _program LIBRARY_OUTPUT_DIRECTORY ${package})
  target_link_libraries(garfish_program_extension PRIVATE garfish_program)
  nanobind_add_stub(garfish_program_stub MODULE garfish._program OUTPUT ${package}/_program.pyi
    PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS garfish_extension garfish_program_extension)
  add_dependencies(garfish_python garfish_program_stub)
endif()
