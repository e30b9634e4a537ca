# libFuzzer programs, which scripts/fuzz runs. Without GARFISH_FUZZ they are only described, for the linters.

add_library(garfish_fuzz_harness OBJECT EXCLUDE_FROM_ALL harness.cpp outline.cpp)
garfish_compile_options(garfish_fuzz_harness)
target_include_directories(garfish_fuzz_harness PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

foreach(parser safetensors checkpoint quantize patterns tuning_cache plugin_state)
  add_executable(fuzz_${parser} ${parser}.cpp)
  garfish_compile_options(fuzz_${parser})
  target_link_libraries(fuzz_${parser} PRIVATE garfish_fuzz_harness garfish_tensorrt_logic garfish_internal)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  if(GARFISH_FUZZ)
    add_test(NAME Fuzz.AcceptsTheSeedsOf.${parser}
      COMMAND fuzz_${parser} -runs=0 ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${parser})
    set_tests_properties(Fuzz.AcceptsTheSeedsOf.${parser} PROPERTIES ENVIRONMENT GARFISH_FUZZ_MUST_ACCEPT=1)
  else()
    set_target_properties(fuzz_${parser} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endforeach()
target_sources(fuzz_checkpoint PRIVATE model_folder.cpp)
target_sources(fuzz_quantize PRIVATE model_folder.cpp)
target_link_libraries(fuzz_patterns PRIVATE garfish_pcre2)

# Only the parsers guide the search. Counting the turns of the kernels' loops would only slow it.
if(GARFISH_FUZZ)
  foreach(part checkpoint model tuning tensorrt_logic weights)
    target_compile_options(garfish_${part} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()
