#!/usr/bin/env bash
# Gives cmake/check_ptxas.sh a stand-in for nvcc that prints lines as ptxas 13.0 does.
set -euo pipefail

launcher=$(dirname "$0")/../../cmake/check_ptxas.sh
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# expect kept|removed COMPILER_STATUS COMPILER_MESSAGES PATTERN_OF_OUTPUT
expect() {
  local object=$scratch/kernel.o status=0 output
  # shellcheck disable=SC2016 # The inner shell expands these.
  output=$("$launcher" bash -c 'touch "$4"; echo "$2" >&2; exit "$1"' nvcc "$2" "$3" -o "$object" 2>&1) || status=$?
  if [[ $1 == kept ]]; then [[ $status == 0 && -e $object ]]; else [[ $status != 0 && ! -e $object ]]; fi &&
    [[ $output =~ $4 ]] && return
  echo "expected the object to be $1 after '$3', but got status $status and '$output'"
  exit 1
}

heading=$'ptxas info    : Function properties for kernel\n'
expect kept 0 "$heading    8 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" '^$'
expect removed 0 "$heading    8 bytes stack frame, 40 bytes spill stores, 40 bytes spill loads" 'spill in kernel'
expect removed 0 'ptxas info    : (C7520) Potential Performance Loss: wgmma.mma_async instructions' 'error.*C7520'
expect removed 2 'kernel.cu(1): error: expected a declaration' '^kernel.cu.*declaration$'
