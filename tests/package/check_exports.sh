#!/usr/bin/env bash
# Usage: check_exports.sh LIBRARY
set -euo pipefail

headers=$(dirname "$0")/../../include/garfish
exported=$(nm --dynamic --defined-only --demangle --format=just-symbols "$1")

echo "The C functions are those that garfish.h declares."
diff <(grep -oP '^GARFISH_API [^(]*\b\Kgarfish_\w+(?=\()' "$headers/garfish.h" | sort) \
  <(grep '^garfish_' <<<"$exported" | sort)

echo "Every other symbol is in our namespace, and the public headers mention each part of its name."
while read -r symbol; do
  [[ $symbol =~ ^([a-z\ ]+\ for\ )?garfish::([[:alnum:]_:~]+) ]] || { echo "foreign: $symbol" && exit 1; }
  for word in ${BASH_REMATCH[2]//[:~]/ }; do
    grep -rqw "$word" "$headers" || { echo "internal: $symbol" && exit 1; }
  done
done < <(grep -v '^garfish_' <<<"$exported")

echo "The soname changes with each minor version."
version=$(grep -oP '^project\(garfish VERSION \K\d+\.\d+' "$headers/../../CMakeLists.txt")
readelf --dynamic "$1" | grep -F "soname: [libgarfish.so.$version]"

echo "The library starts without NVIDIA's libraries, or any of our other dependencies."
needed=$(readelf --dynamic "$1" | grep NEEDED)
if grep -E 'libcu|libnv|libnccl|libfmt' <<<"$needed"; then exit 1; fi
