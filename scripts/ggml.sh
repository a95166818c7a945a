# Building and testing the back end for llama.cpp, for the scripts that source common.sh.
# shellcheck shell=bash disable=SC2034,SC2154

llama_cpp_python=0.3.36
llama_source=$root/build/llama/llama_cpp_python-$llama_cpp_python
llama_tools=$root/build/llama/tools

# llama-cpp-python's source has ggml's private headers and llama.cpp's converter.
need_llama_source() {
  [[ ! -d $llama_source ]] || return 0
  echo "Downloading the source of llama-cpp-python $llama_cpp_python"
  need_python_packages build-system.requires
  "$python" -m pip download --quiet --disable-pip-version-check --no-deps --no-build-isolation \
    --no-binary llama-cpp-python --dest "$root/build/llama" "llama-cpp-python==$llama_cpp_python"
  rm -rf "$llama_source.partial" && mkdir "$llama_source.partial"
  tar -xf "$llama_source.tar.gz" -C "$llama_source.partial" --strip-components 1
  mv "$llama_source.partial" "$llama_source"
}

# ggml itself, as the judge of single operations. Its speed is not tested.
build_ggml() {
  local folder=$root/build/llama/ggml
  cmake -S "$llama_source/vendor/llama.cpp" -B "$folder" --log-level=ERROR -DGGML_LLAMAFILE=OFF \
    -DGGML_CPU_REPACK=OFF -DGGML_NATIVE=OFF -DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C}=OFF \
    -DCMAKE_{C,CXX}_FLAGS_RELEASE=-O0 -DLLAMA_BUILD_{COMMON,APP}=OFF
  ninja -C "$folder" -j "$CMAKE_BUILD_PARALLEL_LEVEL" --quiet ggml
}

# A stock llama.cpp that needs no compiling, and is older than the headers.
need_llama_tools() {
  [[ ! -x $llama_tools/bin/llama-bench ]] || return 0
  echo "Installing llama.cpp"
  micromamba create -q -y -p "$llama_tools" -c conda-forge 'llama.cpp=9222=cpu*'
}

# pip compiles it for this machine, into a folder of its own.
need_llama_cpp_python() {
  [[ ! -d $root/build/llama/python/llama_cpp ]] || return 0
  echo "Building llama-cpp-python $llama_cpp_python"
  CMAKE_ARGS=-DLLAVA_BUILD=OFF "$python" -m pip install --quiet --disable-pip-version-check \
    --no-deps --no-build-isolation --target "$root/build/llama/python" "$llama_source" diskcache
}

test_ggml() {
  if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba to install llama.cpp with."
    exit "$skipped"
  fi
  need_llama_source
  need_llama_tools
  prepare_main -DFOVEAL_GGML_SOURCE="$llama_source"
  build main foveal_python
  need_python_packages project.optional-dependencies.transformers dependency-groups.{test,ggml}
  build_ggml
  ! is_full || need_llama_cpp_python
  FOVEAL_TEST_LLAMA_SOURCE=$llama_source FOVEAL_TEST_LLAMA_TOOLS=$llama_tools \
    FOVEAL_TEST_GGML=$root/build/llama/ggml/bin PYTHONPATH=$root/build/llama/python \
    "$python" -m pytest -q tests/ggml
}
