# The metal and hip groups of scripts/test, and what scripts/lint needs to read their sources.
# shellcheck shell=bash disable=SC2154

metal_cpp=$root/build/metal-cpp/mlx/include/metal_cpp

has_clang_22() { is_installed clang-22 || { apt_get update && apt-cache show clang-22; } &>/dev/null; }

need_model() {
  need_compilers
  need_packages libgtest-dev libgmock-dev libboost-context-dev clang-22
  need_python_packages build-system.requires project.dependencies
}

need_hip() { need_packages libamdhip64-dev lld-22; }

# Apple's metal-cpp is in no package of its own, but the wheel of Apple's MLX carries it.
need_metal_cpp() {
  [[ ! -d $metal_cpp ]] || return 0
  need_packages unzip
  local folder=$root/build/metal-cpp
  "$python" -m pip download --quiet --disable-pip-version-check --no-deps --dest "$folder" \
    --platform macosx_14_0_arm64 --only-binary :all: 'mlx-metal==0.32.*'
  unzip -qo "$folder"/*.whl 'mlx/include/metal_cpp/*' -d "$folder"
}

# test_on_model BACKEND [CMAKE_OPTION...]
test_on_model() {
  configure shader -DFOVEAL_TESTS=ON -DFOVEAL_MODEL_TESTS=ON -DFOVEAL_CUDA_ARCHITECTURES= \
    -DFOVEAL_PYTHON=ON -DPython_EXECUTABLE="$python" \
    -DFOVEAL_QUICK_BUILD="$(by_depth ON OFF)" "${@:2}"
  build shader "$1_tests"
  run_ctest shader -L "$1"
}

prepare_model() {
  ! is_mac || skip "The software model needs Linux."
  if ! has_clang_22; then
    echo "This needs clang-22, which apt does not have."
    exit "$skipped"
  fi
  need_model
}

# On a Mac, Apple's compiler and the GPU take the model's place.
test_metal_on_mac() {
  prepare_main
  build main foveal_tests foveal_python
  if xcrun metal --version &>/dev/null; then
    xcrun metal -std=metal3.1 -fno-fast-math -c build/main/metal/foveal.metal -o /dev/null
  else
    echo "Xcode's Metal compiler is not installed, so only the driver compiles the kernels."
  fi
  "$python" -c 'import foveal; exit("metal.prefill" not in str(foveal.devices()))' || exit "$compiled"
  FOVEAL_TEST_PATIENCE=120 run_ctest main -R metal
}

test_metal() {
  if is_mac; then
    test_metal_on_mac
    return
  fi
  prepare_model
  need_metal_cpp
  FOVEAL_TEST_SCALE=${FOVEAL_TEST_SCALE:-$(by_depth 0.05 0.3)} test_on_model metal \
    -DFOVEAL_METAL_CPP="$metal_cpp"
}

test_hip() {
  prepare_model
  need_hip
  need_packages llvm-22
  FOVEAL_TEST_SCALE=${FOVEAL_TEST_SCALE:-$(by_depth 0.03 0.1)} test_on_model hip \
    -DFOVEAL_HIP_ARCHITECTURES="gfx1100;gfx1201;gfx942$(by_depth '' ';gfx1151;gfx90a;gfx950')" \
    -DFOVEAL_HIP_COMPILER=clang++-22
}
