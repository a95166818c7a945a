# The webgpu group of scripts/test.
# shellcheck shell=bash disable=SC2154

lavapipe=$root/build/lavapipe

# Mesa's software Vulkan. conda-forge's compiles a kernel in half the time of Debian 12's.
need_lavapipe() {
  ! is_mac || skip "There is no GPU."
  if ! command -v micromamba >/dev/null; then
    echo "There is no GPU, and no micromamba to install a software one with."
    exit "$skipped"
  fi
  [[ -d $lavapipe ]] || micromamba create -qy -p "$lavapipe" -c conda-forge mesa-lavapipe
  need_packages libvulkan1
}

use_wgpu() {
  FOVEAL_WEBGPU_LIBRARY=$(echo "$(wgpu_folder)"/libwgpu_native-release.*)
  export FOVEAL_WEBGPU_LIBRARY
}

use_lavapipe() {
  VK_DRIVER_FILES=$lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json
  export VK_DRIVER_FILES MESA_SHADER_CACHE_DIR=$lavapipe/cache LP_NUM_THREADS=1
  export FOVEAL_WEBGPU=software
}

has_adapter() { "$python" -c 'import foveal; exit("webgpu:0" not in str(foveal.devices()))'; }

webgpu_routes() {
  build/main/tests/foveal_tests --gtest_list_tests --gtest_filter='*.HeadSizes/webgpu_*' |
    grep -o 'webgpu_[a-z]*' | tac
}

# A line has the tests, the subgroup size, FOVEAL_WEBGPU's words and the share of the cases.
# Nearly every case compiles a kernel of its own, so the time follows the number of cases.
quick_lavapipe_runs() {
  local route words=default-limits,matrix-model
  for route in $(webgpu_routes); do
    echo "*RandomCalls/$route:*.Accept*/$route:*.Fault*/$route:*ByMask/$route 8 $words,f16 0.02"
  done
  cat <<END
*TypicalCalls/webgpu_*:*Backends.*/webgpu:*Caches.*/webgpu 8 $words,no-subgroups 0.05
WebGpu* 8 , 1
END
}

# Runs that share kernels are far apart, so that the second finds them in Mesa's cache.
full_lavapipe_runs() {
  local features route routes words
  routes=$(webgpu_routes)
  for features in no-subgroups f16; do
    words=default-limits,matrix-model,$features
    for route in $routes; do
      case $route in
        # It needs subgroups.
        webgpu_broadcast) echo "*/$route:-*BatchOf65536* 8 ${words%,no-subgroups} 1" ;;
        *) echo "*/$route:-*BatchOf65536* 8 $words 1" ;;
      esac
    done
    # One of its three cases, which take minutes.
    echo "*BatchOf65536/webgpu_* 8 $words 0.34"
    echo "*Backends.*/webgpu:*Caches.*/webgpu 8 $words 1"
  done
  cat <<END
WebGpu* 8 , 1
*HeadSizes/webgpu_flash:*HeadSizes/webgpu_decode 8 f16 0.2
*HeadSizes/webgpu_broadcast:*TileEdges/webgpu_broadcast 4 default-limits 0.1
*HeadSizes/webgpu_broadcast:*TileEdges/webgpu_broadcast 16 f16 0.1
END
}

run_on_lavapipe() {
  local tests lanes words share output status=0
  read -r tests lanes words share <<<"$1"
  output=$(LP_NATIVE_VECTOR_WIDTH=$((32 * lanes)) FOVEAL_WEBGPU=software,$words \
    FOVEAL_TEST_SCALE=$share build/main/tests/foveal_tests --gtest_brief=1 \
    --gtest_filter="$tests" 2>&1) || status=1
  printf '%s\n' "${tests%%:-*} ($words; subgroups of $lanes)" "$output" | sed '/: Skipped$/,+1d'
  if [[ $output != *"[  PASSED  ] "[1-9]* ]]; then
    echo "No test of this run passed."
    status=1
  fi
  return "$status"
}

run_suite_on_lavapipe() {
  export -f run_on_lavapipe
  # shellcheck disable=SC2016
  "$(by_depth quick full)_lavapipe_runs" | FOVEAL_TEST_BRIEF=1 FOVEAL_TEST_PATIENCE=600 \
    xargs -d '\n' -n 1 -P "$CMAKE_BUILD_PARALLEL_LEVEL" bash -c 'run_on_lavapipe "$0"'
}

test_webgpu() {
  prepare_main
  build main foveal_tests foveal_python
  need_python_packages project.optional-dependencies.onnx dependency-groups.test
  use_wgpu
  if has_adapter; then
    FOVEAL_WEBGPU=${FOVEAL_WEBGPU-},matrix-model FOVEAL_TEST_PATIENCE=60 \
      run_ctest main -R 'webgpu|WebGpu'
  else
    need_lavapipe
    use_lavapipe
    has_adapter || fail "lavapipe is installed, but wgpu-native does not find it"
    run_suite_on_lavapipe
    # These calls are small, so compiling them well would not pay.
    export GALLIVM_PERF=nopt
  fi
  "$python" -m pytest -q tests/python/test_webgpu.py
  "$python" -m pytest -q tests/python/test_onnx_devices.py -k webgpu
}
