# Building, testing and linting the browser's module, for the scripts that source common.sh.
# shellcheck shell=bash disable=SC2034,SC2154

web_tools=$root/build/web-tools

need_web_tools() {
  [[ ! -x $web_tools/bin/biome ]] || return 0
  command -v micromamba >/dev/null || fail "this needs micromamba, to install Emscripten"
  echo "Installing Emscripten and Biome"
  micromamba create -q -y -p "$web_tools" -c conda-forge emscripten=4.0.9 biome=2.4
}

configure_web() {
  need_compilers
  need_web_tools
  # Emscripten runs the python3 and the node that came with it. ccache does not know its driver.
  PATH=$web_tools/bin:$PATH emcmake cmake -S "$root/web" -B "$root/build/web" \
    --log-level=WARNING -DCMAKE_CXX_COMPILER_LAUNCHER=
}

build_site() {
  configure_web
  PATH=$web_tools/bin:$PATH build web
}

test_web() {
  need_packages chromium
  if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba to install Emscripten with."
    exit "$skipped"
  fi
  build_site
  need_python_packages project.dependencies dependency-groups.web
  need_conda typescript --no-deps typescript=5.9
  local compiler=$root/build/typescript/lib/node_modules/typescript/bin
  PATH=$web_tools/bin:$compiler:$PATH "$python" -m pytest -q tests/web
}

# Uses `check` and `status` of scripts/lint.
check_web() {
  if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba to install Emscripten and Biome with, so web/ is left out."
    return 0
  fi
  configure_web
  (cd web && "$web_tools/bin/biome" ci --colors=off ./*.js ./*.ts) || status=1
  local sysroot=("$web_tools"/lib/emscripten-*/cache/sysroot)
  check '^web/.*\.cpp$' -P "$CMAKE_BUILD_PARALLEL_LEVEL" -I {} "$(need_tool clang-tidy 22)" --quiet {} \
    -- --target=wasm32-unknown-emscripten --sysroot="${sysroot[0]}" -std=c++20 -fwasm-exceptions \
    -isystem "${sysroot[0]}/include/compat" -isystem build/web/include -Iinclude -Isrc
}
