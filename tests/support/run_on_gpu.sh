#!/usr/bin/env bash
# Runs a program that needs a GPU. Exits with 77, CTest's "skipped", if the program does or if GoogleTest
# skips every case; where GARFISH_REQUIRE_GPU is 1, that is a failure instead.
set -u

output=$("$@" 2>&1)
status=$?
printf '%s\n' "$output"
[[ $status == 0 && $output == *'[  PASSED  ] 0 tests'* ]] && status=77
[[ $status == 77 && ${GARFISH_REQUIRE_GPU:-} == 1 ]] && status=1
exit "$status"
