# garfish_compile_options(TARGET): the language level and the warnings of everything we compile.
function(garfish_compile_options target)
  set(warnings -Wall -Wextra -Wshadow)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF
    CUDA_STANDARD_REQUIRED OFF)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:${warnings};-Wpedantic;-Wconversion;-Wno-sign-conversion>"
    # Fusing a multiply with an add behind our back would make results differ between machines.
    "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>"
    # Clang blames us for what libstdc++ 12's own stable_sort calls.
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-deprecated-declarations>"
    # CMake 3.25 drops CUDA_STANDARD 20.
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra>")
  if(GARFISH_WERROR)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>"
      "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xptxas=-v>")
    set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
      ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_ptxas.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()

# garfish_precompile(TARGET HEADERS...): only with sanitizers. Other builds share their objects through ccache,
# and their flags with clang-tidy, and a precompiled header would hinder both.
function(garfish_precompile target)
  if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=" AND NOT GARFISH_CUDA)
    target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <filesystem> <functional> <map> ${ARGN})
  endif()
endfunction()
