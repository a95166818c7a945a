# The sm100 group of scripts/test: the Blackwell kernels, checked without a Blackwell.
# shellcheck shell=bash disable=SC2154  # common.sh and scripts/test set the other variables.

sm100_tools=$PWD/build/sm100-tools
cutlass_include=$sm100_tools/cutlass_library/source/include

# CUTLASS's headers and the disassembler. Nothing of them is imported, so they stay out of .venv.
need_sm100_tools() {
  [[ ! -d $cutlass_include ]] || return 0
  need_python_packages
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
    --target "$sm100_tools" nvidia-cutlass==4.2.0.0 'nvidia-cuda-cuobjdump==13.*' \
    'nvidia-cuda-nvdisasm==13.*'
}

has_hopper() {
  [[ $(nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) == 9.0 ]]
}

test_sm100() {
  if ! command -v nvcc >/dev/null || [[ ${FOVEAL_CUDA_ARCHITECTURES-detected} == "" ]]; then
    echo "There is no nvcc, or FOVEAL_CUDA_ARCHITECTURES is empty."
    exit "$skipped"
  fi
  need_compilers
  need_packages libgtest-dev libgmock-dev
  need_sm100_tools
  configure sm100 -DFOVEAL_TESTS=ON -DFOVEAL_SM100_TESTS=ON -DFOVEAL_CUDA_ARCHITECTURES='90;100' \
    -DFOVEAL_CUDA_KERNELS="$cuda_kernels" -DFOVEAL_CUTLASS_INCLUDE="$cutlass_include"
  build sm100 foveal_sm100_{0,1,2} foveal_sm100_layouts
  PATH=$sm100_tools/nvidia/cu13/bin:$PATH "$python" tests/sm100/check_machine_code.py \
    build/sm100/libfoveal_sm100_{0,1,2}.a
  build/sm100/tests/sm100/foveal_sm100_layouts --gtest_brief=1
  if has_hopper; then
    build sm100 foveal_sm100_tests foveal_sm100_faults
    run_ctest sm100/tests/sm100 -L model
  else
    echo "The kernels were not run: their model needs a Hopper GPU."
  fi
}
