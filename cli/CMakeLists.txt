add_executable(garfish_cli
  apply.cpp
  arguments.cpp
  bench.cpp
  bench_ranks.cpp
  dequantize.cpp
  info.cpp
  inspect.cpp
  main.cpp
  overflow.cpp
  quantize.cpp
  run.cpp
  sample_model.cpp
  scheme_choice.cpp
  shards.cpp
  terminal.cpp
  tune.cpp
  verify.cpp
  workloads.cpp)
garfish_compile_options(garfish_cli)
set_target_properties(garfish_cli PROPERTIES OUTPUT_NAME garfish RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(garfish_cli PRIVATE garfish garfish_CLI11 garfish_fmt garfish_nlohmann_json)
# The time goes to the library, and these headers compile several times faster unoptimized.
set_source_files_properties(arguments.cpp bench.cpp bench_ranks.cpp inspect.cpp
  PROPERTIES COMPILE_OPTIONS -O0)
