#!/usr/bin/env bash
# Usage: tests/package/wheel_test.sh [--long]
# Builds a wheel, and tests its core and its command in a fresh environment outside the checkout. With --long it
# tests all of the wheel with the oldest and the newest PyTorch, and installs the last commit by its git URL.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/../../scripts/setup.sh"

max_bytes=50000000
oldest=('torch==2.11.*' 'transformers==5.24.*' 'charset-normalizer==3.4.0')

[[ $* =~ ^(--long)?$ ]] || usage
choose_device
export GARFISH_CUDA
unset PYTHONDONTWRITEBYTECODE
need_compiler
need_python_build
[[ $GARFISH_CUDA == OFF ]] || need_nvcc
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# An isolated build would have nanobind in a new folder each time, and ccache would miss.
need_python --target tools scikit-build-core
build_wheel() {
  PYTHONPATH=$scratch/tools python3 -m pip wheel --quiet --disable-pip-version-check --no-build-isolation "$checkout"
}

# check ENVIRONMENT TESTS: runs tests on the installed package and its command.
check() {
  stage env -u PYTHONPATH GARFISH_CLI="$1/bin/garfish" "$1/bin/pytest" -q -rs -p no:cacheprovider \
    "$checkout/tests/python/$2"
}

say "A GPU without a toolkit stops the build"
mkdir pretence
ln -s /bin/true pretence/nvidia-smi
output=$(unset GARFISH_CUDA && PATH=$scratch/pretence:$PATH CUDACXX=/bin/false build_wheel 2>&1) &&
  die "the build went on"
[[ $output == *"no CUDA toolkit"* ]] || die "the build failed for another reason: $output"

say "Building the wheel"
build_wheel
wheel=$(echo garfish-*.whl)
bytes=$(stat --format=%s "$wheel")
echo "$wheel has $bytes bytes"
((bytes < max_bytes)) || die "the wheel is too large"
! has_version 3.12 python3 --version || [[ $wheel == *-cp312-abi3-* ]] || die "the wheel is not abi3"

make_venv first
install_into first "$wheel" pytest numpy
check first test_core.py
check first test_command.py

if (($#)); then
  install_into first "${oldest[@]}"
  check first .
  rm -rf first

  make_venv second
  # Older versions of pip refuse a URL without a host.
  install_into second pytest \
    "garfish[transformers] @ git+file://localhost$checkout@$(git -C "$checkout" rev-parse HEAD)"
  check second test_examples.py
  install_into second --force-reinstall "$wheel"
  check second .
fi
conclude
