name: Test
on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # clang-tidy compares with an earlier commit.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The groups left out need nvcc, Debian's clang 22, or a Chromium that is no snap.
      - run: scripts/test cpp webgpu python model package sanitize races neon windows lint

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: scripts/run
      - name: Compile the kernels with Apple's compiler
        run: xcrun metal -std=metal3.1 -fno-fast-math -c build/main/metal/foveal.metal -o foveal.air
      - run: scripts/run devices
      - run: scripts/run doctor
      - run: scripts/test cpp metal python

  windows:
    runs-on: windows-2025
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -v '.[onnx,webgpu]' pytest
      - run: foveal run --check
      - run: foveal doctor
      - run: pytest tests/python/test_{doctor,errors,onnx_library,options,stored_formats}.py
      - run: cmake -S . -B build/tests -DFOVEAL_TESTS=ON
      - run: cmake --build build/tests --config Release --parallel
      - run: ctest --test-dir build/tests --build-config Release --parallel 4 --output-on-failure
        env:
          FOVEAL_TEST_SCALE: "0.2"
