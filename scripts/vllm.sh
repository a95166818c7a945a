# Testing the back ends for vLLM, for scripts/test.
# shellcheck shell=bash disable=SC2154

# vLLM's own requirements would bring another PyTorch and gigabytes of GPU code. So it gets a folder
# with the few packages that it imports on the CPU, and takes the rest from .venv.
need_vllm() {
  local folder=$root/build/vllm wanted=$root/tests/vllm_engine/requirements.txt
  ! cmp -s "$wanted" "$folder/requirements.txt" || return 0
  echo "Installing vLLM"
  rm -rf "$folder"
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
    --target "$folder" -r "$wanted"
  # They are for CUDA and another PyTorch.
  find "$folder/vllm" -name '*.so' -delete
  cp "$wanted" "$folder/requirements.txt"
}

test_vllm() {
  prepare_main
  build main foveal_python
  need_python_packages project.optional-dependencies.transformers dependency-groups.{test,vllm}
  need_vllm
  PYTHONPATH=$root/build/vllm "$python" -m pytest -q tests/vllm_engine
}
