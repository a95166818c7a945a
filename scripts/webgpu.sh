# The webgpu group of scripts/test.
# shellcheck shell=bash disable=SC2154

# Mesa's software Vulkan. conda-forge's compiles a kernel in half the time of Debian 12's.
need_lavapipe() {
  local prefix=$root/build/lavapipe
  if ! command -v micromamba >/dev/null; then
    echo "There is no GPU, and no micromamba to install a software one with."
    exit "$skipped"
  fi
  [[ -d $prefix ]] || micromamba create -qy -p "$prefix" -c conda-forge mesa-lavapipe
  need_packages libvulkan1
  VK_DRIVER_FILES=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json
  export VK_DRIVER_FILES MESA_SHADER_CACHE_DIR=$prefix/cache GALLIVM_PERF=nopt LP_NUM_THREADS=1
  export FOVEAL_WEBGPU=software FOVEAL_TEST_PATIENCE=300
}

has_adapter() { "$python" -c 'import foveal; exit("webgpu:0" not in str(foveal.devices()))'; }

# Each kernel takes lavapipe seconds to compile, so each run keeps to the cases of one head size and
# dtype. A line has: the tests, the subgroup size, FOVEAL_WEBGPU's words, the share, the cases.
# Every route runs on a bare device, and on one with f16, subgroups and lavapipe's own limits.
lavapipe_runs() {
  local routes=':-*Garbage*:*FirstCalls*:*Unused*:*OneHuge*:*QuantizedOutput*:*CacheBeyond*:*Fp8*:*Random*'
  local bare=default-limits,no-subgroups
  cat <<END
WebGpu* 8 , 1
*Backends.*/webgpu:*Caches.*/webgpu:*Garbage*/webgpu_scalar 8 default-limits 0.04
*/webgpu_flash$routes 8 $bare 0.3 64/64 f16
*/webgpu_flash$routes 8 f16 0.1 128/128 f32
*/webgpu_decode$routes 8 $bare 0.3 64/64 f16
*/webgpu_decode$routes 8 f16 0.1 128/128 bf16
*/webgpu_short$routes 8 $bare 0.5 64/64 f16
*/webgpu_narrow$routes 8 $bare 1 16/16 f16
*/webgpu_broadcast$routes 4 default-limits 0.1 64/64 f16
*/webgpu_broadcast$routes 16 f16 0.1 64/64 bf16
*/webgpu_materialized:*/webgpu_folded:*/webgpu_scalar$routes 8 $bare 0.1 64/64 f16
*/webgpu_matrix$routes 8 $bare,matrix-model 0.05 64/64 f16
*/webgpu_short:*/webgpu_materialized:*/webgpu_folded:*/webgpu_scalar:*/webgpu_matrix$routes 8 f16,matrix-model 0.05 128/128 bf16
*/webgpu_narrow$routes 8 f16 1 32/32 f32
END
}

run_on_lavapipe() {
  local tests lanes words share cases
  read -r tests lanes words share cases <<<"$1"
  echo "${tests%%:-*} ($words; subgroups of $lanes; ${cases:-every case})"
  LP_NATIVE_VECTOR_WIDTH=$((32 * lanes)) FOVEAL_WEBGPU=software,$words FOVEAL_TEST_SCALE=$share \
    FOVEAL_TEST_CASE=$cases build/main/tests/foveal_tests --gtest_brief=1 --gtest_filter="$tests" |
    sed '/: Skipped$/,+1d'
  return "${PIPESTATUS[0]}"
}

test_webgpu() {
  prepare_main
  build main foveal_tests foveal_python
  need_python_packages project.optional-dependencies.onnx dependency-groups.test
  FOVEAL_WEBGPU_LIBRARY=$(wgpu_folder)/libwgpu_native-release.so
  export FOVEAL_WEBGPU_LIBRARY
  if has_adapter; then
    FOVEAL_WEBGPU=matrix-model FOVEAL_TEST_PATIENCE=60 run_ctest main -R 'webgpu|WebGpu'
  else
    need_lavapipe
    has_adapter || fail "lavapipe is installed, but wgpu-native does not find it"
    export -f run_on_lavapipe
    # shellcheck disable=SC2016
    lavapipe_runs | xargs -d '\n' -n 1 -P "$CMAKE_BUILD_PARALLEL_LEVEL" bash -c 'run_on_lavapipe "$0"'
  fi
  "$python" -m pytest -q tests/python/test_webgpu.py
  "$python" -m pytest -q tests/python/test_onnx_devices.py -k 'webgpu and (buffer or 24-24)'
}
