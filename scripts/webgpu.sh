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

use_lavapipe() {
  VK_DRIVER_FILES=$lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json
  export VK_DRIVER_FILES MESA_SHADER_CACHE_DIR=$lavapipe/cache LP_NUM_THREADS=1
  export FOVEAL_WEBGPU=software
}

has_adapter() { "$python" -c 'import foveal; exit("webgpu:0" not in str(foveal.devices()))'; }

webgpu_routes() {
  build/main/tests/foveal_tests --gtest_list_tests --gtest_filter='*.HeadSizes/webgpu_*' |
    grep -o 'webgpu_[a-z_]*' | tac
}

# A line has the tests, the library, the subgroup size, FOVEAL_WEBGPU's words and the share of the
# cases. Nearly every case compiles a kernel of its own, so the time follows the number of cases.
quick_lavapipe_runs() {
  local route tests
  echo "WebGpu* dawn 8 , 1"
  for route in $(webgpu_routes); do
    tests="*RandomCalls/$route:*.Accept*/$route:*.Fault*/$route:*HiddenBy*Mask/$route"
    # Its two passes compile slowly, and the tests of the device run them too.
    [[ $route != webgpu_materialized_matrix ]] || tests="*.Accept*/$route:*ByMask/$route"
    echo "$tests dawn 8 default-limits 0.02"
  done
  cat <<END
*TypicalCalls/webgpu_*:*Backends.*/webgpu:*Caches.*/webgpu wgpu 8 default-limits,no-subgroups 0.05
WebGpu.*:-*Features wgpu 8 , 1
END
}

# Each route runs under both libraries, and without subgroups under wgpu-native if it can.
full_lavapipe_runs() {
  local library route routes words
  routes=$(webgpu_routes)
  for library in dawn wgpu; do
    words=default-limits
    [[ $library == dawn ]] || words+=,no-subgroups
    for route in $routes; do
      case $library,$route in
        wgpu,*matrix) ;;
        wgpu,webgpu_broadcast) echo "*/$route:-*BatchOf65536* wgpu 8 default-limits 1" ;;
        *) echo "*/$route:-*BatchOf65536* $library 8 $words 1" ;;
      esac
    done
    # One of its three cases, which take minutes.
    echo "*BatchOf65536/webgpu_* $library 8 $words 0.34"
    echo "*Backends.*/webgpu:*Caches.*/webgpu $library 8 $words 1"
    echo "WebGpu* $library 8 , 1"
  done
  cat <<END
*HeadSizes/webgpu_flash:*HeadSizes/webgpu_decode wgpu 8 f16 0.2
*HeadSizes/webgpu_matrix dawn 8 , 0.2
*HeadSizes/webgpu_broadcast:*TileEdges/webgpu_broadcast wgpu 4 default-limits 0.1
*HeadSizes/webgpu_broadcast:*TileEdges/webgpu_broadcast wgpu 16 f16 0.1
END
}

run_on_lavapipe() {
  local tests library lanes words share output status=0
  read -r tests library lanes words share <<<"$1"
  local -n path=${library}_library
  # Optimizing a kernel with matrices takes longer than its cases do.
  [[ $tests != *matrix* && $tests != WebGpu* ]] || export GALLIVM_PERF=nopt
  output=$(LP_NATIVE_VECTOR_WIDTH=$((32 * lanes)) FOVEAL_WEBGPU=software,$words \
    FOVEAL_WEBGPU_LIBRARY=$path FOVEAL_TEST_SCALE=$share build/main/tests/foveal_tests \
    --gtest_brief=1 --gtest_filter="$tests" 2>&1) || status=1
  printf '%s\n' "${tests%%:-*} ($library; $words; subgroups of $lanes)" "$output" |
    sed '/: Skipped$/,+1d; /^Warning: .* artificially reduced/d'
  if [[ $output != *"[  PASSED  ] "[1-9]* ]]; then
    echo "No test of this run passed."
    status=1
  fi
  return "$status"
}

run_suite_on_lavapipe() {
  export -f run_on_lavapipe
  export dawn_library wgpu_library
  # shellcheck disable=SC2016
  "$(by_depth quick full)_lavapipe_runs" | FOVEAL_TEST_BRIEF=1 FOVEAL_TEST_PATIENCE=600 \
    xargs -d '\n' -n 1 -P "$CMAKE_BUILD_PARALLEL_LEVEL" bash -c 'run_on_lavapipe "$0"'
}

test_webgpu() {
  prepare_main
  build main foveal_tests foveal_python foveal_packaged_dawn
  need_python_packages project.optional-dependencies.{onnx,webgpu} dependency-groups.test
  dawn_library=$root/build/main/tests/webgpu/dawn/libfoveal_packaged_dawn.so
  wgpu_library=$(echo "$(wgpu_folder)"/libwgpu_native-release.*)
  if has_adapter; then
    local library
    for library in "$dawn_library" "$wgpu_library"; do
      FOVEAL_WEBGPU_LIBRARY=$library FOVEAL_TEST_PATIENCE=60 run_ctest main -R 'webgpu|WebGpu'
    done
  else
    need_lavapipe
    use_lavapipe
    has_adapter || fail "lavapipe is installed, but Dawn does not find it"
    run_suite_on_lavapipe
    # These calls are small, so compiling them well would not pay.
    export GALLIVM_PERF=nopt
  fi
  "$python" -m pytest -q tests/python/test_webgpu.py
  "$python" -m pytest -q tests/python/test_onnx_devices.py -k webgpu
}
