# Defines the GTest:: targets, from the system's package if there is one and otherwise from a pinned download.

find_package(GTest 1.11 CONFIG QUIET)
if(NOT TARGET GTest::gmock)
  message(STATUS "GoogleTest 1.11 or later is not installed; downloading it")
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest SYSTEM
    URL https://github.com/google/googletest/releases/download/v1.15.2/googletest-1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926)
  FetchContent_MakeAvailable(googletest)
endif()
