# What scripts/run and scripts/test share: installing what is missing, and building.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python
export CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc 2>/dev/null || sysctl -n hw.ncpu)}
export CMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER=ccache
# With one name for the compiler, and paths relative to the checkout, pip's builds hit the cache.
export CC=${CC:-cc} CXX=${CXX:-c++} CCACHE_BASEDIR=$root
export PATH=$PATH:/usr/local/cuda/bin
# Packages are installed without bytecode, and each import of PyTorch would compile it anew.
export PYTHONDONTWRITEBYTECODE="" PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-$root/build/bytecode}

# What a group of scripts/test exits with when it ran nothing, or could only compile.
# shellcheck disable=SC2034
skipped=77 compiled=78

fail() {
  echo "$0: $*" >&2
  exit 1
}

skip() {
  echo "$*" >&2
  exit "$skipped"
}

is_mac() { [[ $(uname) == Darwin ]]; }

is_installed() { [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

apt_get() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

# Homebrew's counterparts of Debian's packages.
need_formulae() {
  command -v brew >/dev/null || fail "this needs Homebrew; without it use 'pip install .'"
  local package formula
  for package; do
    case $package in
      # Xcode's tools bring the first three, and the build downloads the others.
      g++ | git | unzip | libfmt-dev | libhwy-dev) continue ;;
      cmake | ccache) formula=$package ;;
      ninja-build) formula=ninja ;;
      libgtest-dev | libgmock-dev) formula=googletest ;;
      python3-dev | python3-venv) formula=python ;;
      *) skip "This needs $package, from Debian or Ubuntu." ;;
    esac
    brew list "$formula" &>/dev/null || brew install --quiet "$formula"
  done
  # Apple's own python3 is too old.
  PATH=$(brew --prefix)/bin:$PATH
}

need_packages() {
  if is_mac; then
    need_formulae "$@"
    return
  fi
  command -v dpkg-query >/dev/null ||
    fail "this needs Debian, Ubuntu or macOS; elsewhere use 'pip install .'"
  local package missing=()
  for package; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}"
  apt_get update
  apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs lists of pyproject.toml, named by their keys, into .venv.
need_python_packages() {
  if [[ ! -x $root/.venv/bin/pip ]]; then
    need_packages python3-dev python3-venv
    python3 -c 'import tomllib' 2>/dev/null || fail "this needs Python 3.11 or newer as python3"
    python3 -m venv "$root/.venv"
    # The environment imports foveal from the checkout.
    echo ../../../../python >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/foveal.pth"
  fi
  local key wanted
  for key; do
    wanted=$("$python" -c '
import functools, sys, tomllib
project = tomllib.load(sys.stdin.buffer)
print(*functools.reduce(dict.__getitem__, sys.argv[1].split("."), project), sep="\n")
' "$key" <"$root/pyproject.toml")
    [[ $wanted != "$(cat "$root/.venv/$key.txt" 2>/dev/null)" ]] || continue
    echo "Installing ${wanted//$'\n'/ }"
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile -r /dev/stdin <<<"$wanted"
    # A new file, since a copied environment may share the old one through a hard link.
    rm -f "$root/.venv/$key.txt"
    echo "$wanted" >"$root/.venv/$key.txt"
  done
}

# need_conda NAME ARGUMENT... has micromamba install into build/NAME, unless that is done.
need_conda() {
  local folder=$root/build/$1
  [[ ${*:2} != "$(cat "$folder/installed.txt" 2>/dev/null)" ]] || return 0
  command -v micromamba >/dev/null || skip "This needs micromamba, to install ${*:2}."
  echo "Installing ${*:2}"
  rm -rf "$folder"
  micromamba create -qy -p "$folder" -c conda-forge "${@:2}"
  echo "${*:2}" >"$folder/installed.txt"
}

need_compilers() {
  need_packages g++ cmake ninja-build ccache libfmt-dev libhwy-dev
}

# configure NAME [OPTION...] prepares build/NAME, unless it already has these settings.
configure() {
  local folder=$root/build/$1 settings
  settings="$* ${FOVEAL_CUDA_ARCHITECTURES-detected} $(command -v nvcc nvidia-smi || true)"
  [[ $settings != "$(cat "$folder/settings.txt" 2>/dev/null)" ]] || return 0
  rm -f "$folder/settings.txt"
  cmake -S "$root" -B "$folder" --log-level=WARNING --no-warn-unused-cli -U 'FOVEAL_*' "${@:2}"
  echo "$settings" >"$folder/settings.txt"
}

# The wgpu package has wgpu-native's headers and library here.
wgpu_folder() { "$python" -c 'import site; print(site.getsitepackages()[0] + "/wgpu/resources")'; }

# The build that serves Python. The C++ tests share its objects.
configure_main() {
  need_compilers
  need_python_packages build-system.requires project.dependencies
  configure main -DFOVEAL_PYTHON=ON -DPython_EXECUTABLE="$python" \
    -DFOVEAL_WEBGPU_HEADERS="$(wgpu_folder)" "$@"
}

# build NAME [TARGET...]
build() { ninja -C "$root/build/$1" -j "$CMAKE_BUILD_PARALLEL_LEVEL" "${@:2}"; }
