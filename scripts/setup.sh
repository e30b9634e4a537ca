# shellcheck shell=bash
# What the scripts in this folder share: finding tools, installing the missing ones, and building.
# Sourcing this file only puts what was installed into .deps/ on the search paths.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$checkout/build
deps=$checkout/.deps
unpacked=$deps/root
unpacked_libraries=$unpacked/usr/lib/$HOSTTYPE-linux-gnu

export PATH=$deps/bin:$deps/cuda/bin:$deps/venv/bin:$unpacked/usr/bin:$PATH
export CMAKE_PREFIX_PATH=$unpacked/usr:$unpacked_libraries/cmake${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
export LD_LIBRARY_PATH=$unpacked_libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

say() { printf '\n== %s\n' "$*"; }
die() { printf 'error: %s\n' "$*" >&2 && exit 1; }
usage() { sed -n '2,/^set /s/^# //p' "$0" >&2 && exit 2; }

# stage COMMAND...: runs one check. A failure does not stop the next; `conclude` reports them all.
failed_stages=()
stage() {
  say "$(cut -c -100 <<<"$*")"
  "$@" || failed_stages+=("$*")
}

conclude() {
  ((${#failed_stages[@]} == 0)) || die "these failed:$(printf '\n  %.100s' "${failed_stages[@]}")"
  say "Passed in $SECONDS s"
}

job_count() { echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"; }
has_program() { command -v "$1" >/dev/null; }
has_header() { [[ -e /usr/include/$1 || -e /usr/local/include/$1 || -e $unpacked/usr/include/$1 ]]; }

# has_version LEAST COMMAND...: whether the command runs, and the first version that it prints is new enough.
has_version() {
  local output
  output=$("${@:2}" 2>/dev/null) && [[ $output =~ [0-9]+\.[0-9]+ ]] &&
    printf '%s\n' "$1" "${BASH_REMATCH[0]}" | sort --version-sort --check=quiet
}

may_use_sudo() {
  if [[ -z ${sudo_answer:-} && -t 0 ]] && has_program sudo; then
    read -rp "Install for the whole system, with sudo? Otherwise they go into $deps. [y/N] " sudo_answer
  fi
  [[ ${sudo_answer:=no} == [yY]* ]]
}

apt_install() {
  (($#)) || return 0
  has_program apt-get || die "please install $* (by their Debian names), and run this again"
  say "Installing $*"
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get --yes -qq --no-install-recommends)
  if ((EUID != 0)); then
    may_use_sudo || { "$checkout/scripts/unpack-packages" "$deps" "$@"; return; }
    apt=(sudo "${apt[@]}")
  fi
  "${apt[@]}" update || true # One unreachable source need not stop us.
  "${apt[@]}" install "$@"
}

# make_venv FOLDER
make_venv() {
  need_programs python3
  if python3 -m ensurepip --version &>/dev/null; then
    python3 -m venv "$1"
  else
    # Debian's ensurepip works only when installed for the whole system, but pip can run from its wheel.
    local wheel=usr/share/python-wheels/pip-
    compgen -G "/$wheel*" >/dev/null || apt_install python3-pip-whl
    wheel=$(compgen -G "/$wheel*" || compgen -G "$unpacked/$wheel*")
    python3 -m venv --without-pip "$1"
    "$1/bin/python3" "$wheel/pip" install --quiet --ignore-installed "$wheel"
  fi
}

# install_into ENVIRONMENT PACKAGE...
install_into() {
  say "Installing ${*:2} into $1"
  "$1/bin/python3" -m pip install --quiet --disable-pip-version-check --no-compile "${@:2}"
}

# need_environment NAME PACKAGE...: for packages that would change the versions that the other tests run with.
# Sets `environment` to its folder.
need_environment() {
  environment=$deps/$1
  [[ -x $environment/bin/pip ]] || make_venv "$environment"
  install_into "$environment" "${@:2}"
}

# Prints a .pth file that lets .deps/venv import the packages of the user's own python3, if both are the same
# version of Python. venv's --system-site-packages would miss those of an active virtual environment.
outside_packages() {
  PATH=${PATH//"$deps/venv/bin:"/} python3 -c 'import site, sys
folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
print(f"import site, sys; sys.version_info[:2] == {sys.version_info[:2]} and [*map(site.addsitedir, {folders!a})]")'
}

# need_python REQUIREMENT...: installs those that neither .deps/venv nor the user's python3 has.
need_python() {
  [[ -x $deps/venv/bin/pip ]] || make_venv "$deps/venv"
  outside_packages >"$(compgen -G "$deps/venv/lib/python3*/site-packages")/outside.pth"
  install_into "$deps/venv" "$@"
  hash -r
}

# need_programs NAME...: for programs whose Debian package has the same name.
need_programs() {
  local name missing=()
  for name; do has_program "$name" || missing+=("$name"); done
  apt_install "${missing[@]}"
}

# need_headers HEADER:PACKAGE...
need_headers() {
  local pair missing=()
  for pair; do has_header "${pair%:*}" || missing+=("${pair#*:}"); done
  apt_install "${missing[@]}"
}

# Sets `python_options` to the CMake arguments that build the Python package for python3.
need_python_build() {
  need_python 'nanobind>=3.1,<4'
  [[ -e $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    compgen -G "$unpacked/usr/include/python3*/Python.h" >/dev/null || apt_install libpython3-dev
  # shellcheck disable=SC2034  # The scripts use it.
  python_options=(-DGARFISH_PYTHON=ON -DPython_EXECUTABLE="$(python3 -c 'import sys; print(sys.executable)')")
}

need_compiler() {
  if [[ -z ${CXX:-} ]]; then
    need_programs g++
    if has_version 12.0 g++ -dumpfullversion; then
      export CC=gcc CXX=g++
    else
      need_programs g++-12
      export CC=gcc-12 CXX=g++-12
    fi
  fi
  export CUDAHOSTCXX=${CUDAHOSTCXX:-$CXX}
}

# Looks at the bus too, so that a GPU without its driver is not taken for no GPU.
has_gpu() {
  nvidia-smi --list-gpus &>/dev/null || grep -qsP '^\w+\t10de' /proc/bus/pci/devices
}

need_driver() {
  local otherwise="or set GARFISH_CUDA=OFF to use the CPU"
  has_version 580.0 nvidia-smi --query-gpu=driver_version --format=csv,noheader ||
    die "this machine's NVIDIA GPU needs driver 580 or later; install it, $otherwise"
  has_version 8.0 nvidia-smi --query-gpu=compute_cap --format=csv,noheader ||
    die "this machine's GPU is older than Ampere; use a newer one, $otherwise"
}

need_nvcc() {
  local nvcc
  for nvcc in "${CUDACXX:-nvcc}" /usr/local/cuda{,-13*}/bin/nvcc; do
    if [[ $("$nvcc" --version 2>/dev/null) == *"release 13."* ]]; then
      CUDACXX=$(command -v "$nvcc") && export CUDACXX
      return
    fi
  done
  local environment # One of its own, since PyTorch brings other versions of some of these packages.
  need_environment toolkit 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart,cublas]==13.0.*'
  ln -sfn "$environment"/lib/python3*/site-packages/nvidia/cu13 "$deps/cuda"
  # The wheels lack two links that nvcc and CMake look for.
  ln -sfn lib "$deps/cuda/lib64"
  ln -sfn libcudart.so.13 "$deps/cuda/lib/libcudart.so"
  export CUDACXX=$deps/cuda/bin/nvcc
}

# Sets `device` to the one to run on, and GARFISH_CUDA, unless the user has, to whether that is a GPU.
choose_device() {
  [[ ${GARFISH_CUDA:-ON} =~ ^(ON|OFF)$ ]] || die "GARFISH_CUDA must be ON or OFF"
  if [[ ${GARFISH_CUDA:-ON} == ON ]] && has_gpu; then
    need_driver
    device=cuda GARFISH_CUDA=ON
  else
    device=cpu GARFISH_CUDA=${GARFISH_CUDA:-OFF}
  fi
}

need_build_tools() {
  need_compiler
  need_headers nlohmann/json.hpp:nlohmann-json3-dev CLI/CLI.hpp:libcli11-dev fmt/format.h:libfmt-dev \
    pcre2.h:libpcre2-dev gmock/gmock.h:libgmock-dev
  has_version 3.25 cmake --version || need_python 'cmake>=3.25'
  has_program ninja || need_python ninja
}

# configure CMAKE_ARGUMENTS...: installs what the build needs, and prepares build/.
configure() {
  choose_device
  need_build_tools
  [[ $GARFISH_CUDA == OFF ]] || need_nvcc

  say "Configuring $build (device: $device, CUDA back end: $GARFISH_CUDA)"
  # A folder that was configured by hand keeps its generator.
  CMAKE_GENERATOR=Ninja cmake -S "$checkout" -B "$build" --log-level=WARNING -DGARFISH_CUDA="$GARFISH_CUDA" "$@"
}

# configure_sanitized PRESET CMAKE_ARGUMENTS...: the same for a preset with sanitizers, whose folder becomes `build`.
configure_sanitized() {
  need_build_tools
  need_programs clang-22
  compgen -G "$(clang-22 -print-resource-dir)/lib/*/libclang_rt.fuzzer*" >/dev/null || apt_install libclang-rt-22-dev
  has_program llvm-symbolizer-22 || apt_install llvm-22 # Reports would have no names or lines.
  build=$checkout/build-$1
  say "Configuring $build"
  cmake -S "$checkout" --preset "$@" --log-level=WARNING
}

# compile TARGET
compile() {
  say "Building $1"
  cmake --build "$build" --target "$1" --parallel "$(job_count)"
}
