# All of the command but its entry point, since the Python package runs it too.
add_library(garfish_program OBJECT
  apply.cpp
  arguments.cpp
  bench.cpp
  bench_ranks.cpp
  compare.cpp
  dequantize.cpp
  host.cpp
  info.cpp
  inspect.cpp
  overflow.cpp
  program.cpp
  quantize.cpp
  run.cpp
  sample_model.cpp
  scheme_choice.cpp
  shards.cpp
  terminal.cpp
  tune.cpp
  verify.cpp
  workloads.cpp)
garfish_compile_options(garfish_program)
set_target_properties(garfish_program PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_link_libraries(garfish_program PUBLIC garfish PRIVATE garfish_CLI11 garfish_fmt garfish_nlohmann_json)
# The time goes to the library, and these headers compile several times faster unoptimized.
set_source_files_properties(arguments.cpp bench.cpp bench_ranks.cpp inspect.cpp
  PROPERTIES COMPILE_OPTIONS -O0)

add_executable(garfish_cli main.cpp)
garfish_compile_options(garfish_cli)
set_target_properties(garfish_cli PROPERTIES OUTPUT_NAME garfish RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(garfish_cli PRIVATE garfish_program)
