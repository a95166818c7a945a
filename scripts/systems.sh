# The windows and macos groups of scripts/test, which cross-compile on Linux.
# shellcheck shell=bash disable=SC2154

windows_python=$root/build/windows-python

use_wine() {
  [[ $(uname -m) == x86_64 ]] || skip "Wine needs an x86-64 machine."
  need_packages g++-mingw-w64-x86-64-posix wine wine64 googletest
  export WINEPREFIX=$root/build/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,winedbg.exe='
  # Wine names files in the locale's encoding.
  export LC_ALL=C.UTF-8
  [[ -d $WINEPREFIX ]] || { wine winecfg -v win10 && wineserver --wait; } &>/dev/null
  # One server for all the tests. Its processes must not hold ctest's pipes, which it would wait for.
  wineserver --persistent=60 &>/dev/null || true
  wine wineboot &>/dev/null
  trap 'wineserver --kill || true' EXIT
}

# Windows's own Python, of the host's version, with the wheels that the package and its tests need.
need_windows_python() {
  version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  need_conda windows-python --platform win-64 "python=$version"
  [[ ! -d $windows_python/Lib/site-packages/pytest ]] || return 0
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile --platform win_amd64 \
    --only-binary :all: --target "$windows_python/Lib/site-packages" \
    -r .venv/project.dependencies.txt colorama onnx onnxruntime pytest wgpu==0.32.*
}

configure_windows() {
  configure windows --toolchain "$root/cmake/mingw.cmake" -DFOVEAL_TESTS=ON \
    -DFOVEAL_CUDA_ARCHITECTURES= -DFOVEAL_WEBGPU_HEADERS="$(wgpu_folder)" "$@"
}

test_windows() {
  need_compilers
  need_python_packages build-system.requires project.dependencies
  use_wine
  if ! is_full; then
    configure_windows
    build windows foveal_platform_tests
    run_ctest windows/tests/platform
    return
  fi
  local version packages=$windows_python/Lib/site-packages
  need_windows_python
  configure_windows -DSKBUILD=ON -DFOVEAL_PYTHON=ON -DPython_EXECUTABLE="$python" \
    -DNB_SUFFIX=.pyd -DPython_INCLUDE_DIR="$windows_python/include" \
    -DPython_LIBRARY="$windows_python/libs/python${version/./}.lib"
  build windows -k 0
  wine build/windows/tests/platform/foveal_platform_tests.exe --gtest_brief=1
  test_conformance_under_wine
  rm -rf "$packages/foveal"
  git ls-files python/foveal | tar -cT - | tar -xC "$packages" --strip-components 1
  cmake --install build/windows --component python --prefix "$packages" >/dev/null
  test_package_under_wine
}

test_conformance_under_wine() {
  local tests=build/windows/tests/foveal_tests.exe isas isa
  isas=$(wine "$tests" --gtest_list_tests --gtest_filter='*CpuIsas.RandomCalls*' | grep -oP '= "\K\w+')
  for isa in $isas; do
    echo "On $isa:"
    FOVEAL_CPU_ISA=$isa FOVEAL_TEST_SCALE=${FOVEAL_TEST_SCALE:-0.05} wine "$tests" \
      --gtest_brief=1 --gtest_filter='-*webgpu*:WebGpu*:*65536*' | sed '/: Skipped/,+1d'
  done
}

test_package_under_wine() {
  # Wine 8 lacks parts of the runtimes that NumPy and ONNX Runtime call, and Rust's random bytes.
  WINEDLLOVERRIDES+=';ucrtbase,msvcp140=n,b'
  printf 'EXPORTS\nProcessPrng=advapi32.SystemFunction036\n' >build/windows/random.def
  x86_64-w64-mingw32-gcc-posix -shared build/windows/random.def -o "$windows_python/bcryptprimitives.dll"
  # Python cannot use the pipes and terminals of Linux, so it gets pipes of its own.
  windows() { : | wine "$windows_python/python.exe" "$@" 2>&1 | cat; }
  (cd build/windows && windows -m foveal run --check)
  windows -m foveal bench edge/tiny --output build/windows/bench
  windows -m pytest -q -p no:cacheprovider tests/python/test_{doctor,errors,onnx_library,options,stored_formats}.py
  cmake -S examples/c -B build/windows/example --toolchain "$root/cmake/mingw.cmake" \
    --log-level=WARNING --no-warn-unused-cli -Dfoveal_DIR="$packages/foveal/cmake"
  cmake --build build/windows/example
  [[ $(WINEPATH=$packages/foveal wine build/windows/example/example.exe) == "out: 3 30"* ]]
}

# Zig brings clang, a linker and the C and C++ libraries of macOS, but none of Apple's frameworks.
test_macos() {
  need_compilers
  need_packages llvm-22
  need_python_packages build-system.requires
  need_metal_cpp
  local zig=$root/build/zig
  [[ -d $zig ]] || "$python" -m pip install --quiet --disable-pip-version-check --no-compile \
    --target "$zig" 'ziglang==0.16.*'
  export ZIG_GLOBAL_CACHE_DIR=$zig/cache ZIG_LOCAL_CACHE_DIR=$zig/cache PATH=$zig/ziglang:$PATH
  configure macos --toolchain "$root/cmake/macos.cmake" -DFOVEAL_CUDA_ARCHITECTURES= \
    -DFOVEAL_METAL_CPP="$metal_cpp" -DFOVEAL_WEBGPU_HEADERS="$(wgpu_folder)"
  if ! is_full; then
    # The sources that differ from Linux's.
    ninja -C build/macos -t targets all | grep -oE '^[^:]*(/platform/|/metal/)[^:]*\.o' |
      xargs ninja -C build/macos -j "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  build macos -k 0
  # The stand-ins for the frameworks are empty, so only their names may be left to the loader.
  local unbound
  unbound=$(llvm-nm-22 -mu build/macos/libfoveal.dylib | grep -vF '(from ')
  [[ $unbound == *_MTLCopyAllDevices* ]] || fail "the library does not call Metal"
  ! grep -vE ' _(MTL|NS|objc_|sel_)' <<<"$unbound"
}
