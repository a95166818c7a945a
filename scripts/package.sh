# The package group of scripts/test: a built wheel and the last commit, used away from the checkout.
# shellcheck shell=bash disable=SC2154

# run_installed PYTHON NAME PIP_ARGUMENT... installs into a fresh environment, and runs foveal there.
run_installed() {
  "$1" -m venv --without-pip "$2"
  "$python" -m pip --python "$2/bin/python" install --quiet --disable-pip-version-check \
    --no-compile "${@:3}"
  "$2/bin/foveal" run --check
  "$2/bin/python" -c 'import ctypes, foveal.onnx; ctypes.CDLL(foveal.onnx.library_path())'
}

# link_installed NAME builds and runs the C++ example against that environment's library.
link_installed() {
  cmake -S "$root/examples/cpp" -B example --log-level=WARNING \
    -Dfoveal_DIR="$("$1/bin/python" -c 'import foveal; print(foveal.cmake_dir())')"
  cmake --build example
  [[ $(example/example) == "out: 1 10 2 20 3 30" ]]
}

# catch_from_installed NAME: a caller's C++ library sees the wheel's exceptions as its own.
catch_from_installed() {
  local package=("$PWD/$1"/lib/*/site-packages/foveal)
  "$CXX" -std=c++20 -I"${package[0]}/include" -o catch -x c++ - -L"${package[0]}" -lfoveal \
    -Wl,-rpath,"${package[0]}" <<<'#include <foveal/foveal.hpp>
    int main() {
      try { foveal::attention({}); } catch (const foveal::Error&) { return std::uncaught_exceptions(); }
      return 1;
    }'
  ./catch
}

test_package() {
  away=$(mktemp -d)
  trap 'rm -rf "$away"' EXIT
  export FOVEAL_CUDA_ARCHITECTURES=${FOVEAL_CUDA_ARCHITECTURES-}
  # The host's compilers repeat the main build, which then comes from the cache.
  export CMAKE_ARGS=-DFOVEAL_CUDA_KERNELS=$cuda_kernels
  if is_full; then scripts/wheel "$away"; else scripts/wheel --host-compilers "$away"; fi
  cd "$away" || exit
  local first=python3
  if command -v micromamba >/dev/null; then
    first=$root/build/wheel-python/bin/python
    "$python" -m abi3audit --strict ./*-cp312-abi3-*.whl
  fi
  run_installed "$first" wheel ./*.whl
  link_installed wheel
  # A published library must not look for others in the folders of its builder.
  is_mac || ! readelf -d wheel/lib/*/site-packages/foveal/*.so | grep -F "$root" ||
    fail "the wheel searches the checkout"
  is_full || return 0
  catch_from_installed wheel
  need_conda later-python python=3.14
  run_installed "$root/build/later-python/bin/python" later ./*.whl
  # pip clones into TMPDIR, which then takes the checkout's place for the compiler cache.
  TMPDIR=$away CCACHE_BASEDIR=$away run_installed "$python" git "git+file://$root" \
    --config-settings build-dir=build/wheel
}
