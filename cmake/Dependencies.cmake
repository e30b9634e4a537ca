# Third-party libraries. All but PCRE2 are used as headers alone, so nothing built here needs them to run.

include(FetchContent)

# garfish_header_library(PACKAGE LEAST_VERSION PACKAGE_TARGET URL SHA256): defines garfish_PACKAGE, from the
# system's package if there is one and otherwise from a pinned download.
function(garfish_header_library package least_version package_target url sha256)
  set(target garfish_${package})
  add_library(${target} INTERFACE IMPORTED)
  find_package(${package} ${least_version} CONFIG QUIET)
  if(TARGET ${package_target})
    target_link_libraries(${target} INTERFACE ${package_target})
    return()
  endif()
  message(STATUS "${package} ${least_version} or later is not installed; downloading ${url}")
  # Naming a folder with no CMakeLists.txt keeps the library's own build and install rules out of ours.
  FetchContent_Declare(${package} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(${package})
  FetchContent_GetProperties(${package} SOURCE_DIR source_dir)
  target_include_directories(${target} INTERFACE ${source_dir}/include)
endfunction()

garfish_header_library(nlohmann_json 3.10 nlohmann_json::nlohmann_json
  https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)

if(GARFISH_CLI)
  garfish_header_library(CLI11 2.1 CLI11::CLI11
    https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
    f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
  garfish_header_library(fmt 9 fmt::fmt-header-only
    https://github.com/fmtlib/fmt/archive/refs/tags/10.2.1.tar.gz
    1250e4cc58bf06ee631567523f48848dc4596133e163f02615c97f78bab6c811)
  target_compile_definitions(garfish_fmt INTERFACE FMT_HEADER_ONLY=1)
endif()

# PCRE2 matches the patterns of users and of configs. A downloaded one becomes part of the library.
find_path(PCRE2_INCLUDE_DIR pcre2.h)
find_library(PCRE2_LIBRARY pcre2-8)
add_library(garfish_pcre2 INTERFACE IMPORTED)
target_compile_definitions(garfish_pcre2 INTERFACE PCRE2_CODE_UNIT_WIDTH=8)
if(PCRE2_INCLUDE_DIR AND PCRE2_LIBRARY)
  target_include_directories(garfish_pcre2 INTERFACE ${PCRE2_INCLUDE_DIR})
  target_link_libraries(garfish_pcre2 INTERFACE ${PCRE2_LIBRARY})
else()
  set(url https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.42/pcre2-10.42.tar.gz)
  message(STATUS "PCRE2 is not installed; downloading ${url}")
  FetchContent_Declare(pcre2 URL ${url} SOURCE_SUBDIR src
    URL_HASH SHA256=c33b418e3b936ee3153de2c61cc638e7e4fe3156022a5c77d0711bcbb9d64f1f)
  FetchContent_MakeAvailable(pcre2)
  block()
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # Lets these variables settle its options.
    set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
    set(BUILD_SHARED_LIBS OFF)
    set(PCRE2_STATIC_PIC ON)
    set(PCRE2_BUILD_PCRE2GREP OFF)
    set(PCRE2_BUILD_TESTS OFF)
    add_subdirectory(${pcre2_SOURCE_DIR} ${pcre2_BINARY_DIR} EXCLUDE_FROM_ALL)
  endblock()
  target_include_directories(garfish_pcre2 INTERFACE ${pcre2_BINARY_DIR})
  target_link_libraries(garfish_pcre2 INTERFACE pcre2-8-static)
endif()
