#!/usr/bin/env bash
# Usage: use_from_outside.sh find_package|add_subdirectory BUILD_FOLDER CMAKE_ARGUMENT...
# Builds a copy of the examples as a project of its own, and runs them.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/../.." && pwd)
way=$1
build=$2
scratch=$build/tests/package/$way
cmake=${CMAKE_COMMAND:-cmake}
shift 2

mkdir -p "$scratch"
cp -a "$checkout/examples" "$scratch"
if [[ $way == find_package ]]; then
  # Moving the installation shows that nothing in it depends on where it was put.
  rm -rf "$scratch"/{installed,moved}
  "$cmake" --install "$build" --prefix "$scratch/installed"
  mv "$scratch"/{installed,moved}
  if [[ -d $build/cli ]]; then "$scratch/moved/bin/garfish" info; fi
  set -- "$@" -DCMAKE_PREFIX_PATH="$scratch/moved"
else
  set -- "$@" -DGARFISH_CHECKOUT="$checkout"
fi

"$cmake" -S "$scratch/examples" -B "$scratch/build" "$@"
"$cmake" --build "$scratch/build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
"$scratch/build/linear_c"
"$scratch/build/linear_cpp"
