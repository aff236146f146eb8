#!/bin/sh
# Checks instruction sets that this machine may lack. The first two modes run the Python tests'
# table of cases through runner.cpp, and pass further arguments to pytest. PYTHON names an
# interpreter that has Turnout and pytest. The others run check_kernels.cpp, and need no Python.
#
#   run.sh neon        Arm, under qemu-user (Debian: g++-aarch64-linux-gnu qemu-user)
#   run.sh amx-model   the AMX kernels over a model of the instructions; needs AVX-512 with BF16
#   run.sh old-x86     x86-64 without AVX, and with AVX2 alone, under qemu-user
#   run.sh native SET...
set -eu
cd "$(dirname "$0")/../.."
mode=$1
shift
python=${PYTHON:-.venv/bin/python}
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

compiler=${CXX:-g++}
case $mode in
  neon) compiler=aarch64-linux-gnu-g++ isa=neon unused= ;;
  amx-model) isa=avx512 unused="avx2 avx_vnni" ;;
esac
compile="$(command -v ccache || true) $compiler -std=c++20 -fopenmp -ffp-contract=off"
compile="$compile -Wall -Werror -Iinclude -Isrc -c"

# Usage: build_files FLAGS FILE...
build_files() {
  flags=$1
  shift
  printf '%s\n' "$@" |
    xargs -P "${JOBS:-1}" -I{} sh -c "$compile $flags {} -o $build/\$(echo {} | tr / _).o"
}

case $mode in
  neon | amx-model)
    build_files -O2 src/cpu/*.cpp src/core/*.cpp $(printf 'src/cpu/isa/%s.cpp ' portable $isa)
    [ -z "$unused" ] || build_files -O0 $(printf 'src/cpu/isa/%s.cpp ' $unused)
    [ "$mode" = neon ] || build_files "-O2 -include tests/cpu/amx_model.h" src/cpu/isa/amx.cpp
    tvm_ffi=$("$python" -c "import importlib.util as u; print(u.find_spec('tvm_ffi').origin)")
    build_files "-isystem ${tvm_ffi%/*}/include '-DTURNOUT_VERSION=\"\"'" \
      src/api/*.cpp src/ffi/binding.cpp src/ffi/reader.cpp src/ffi/training.cpp tests/cpu/runner.cpp
    ;;
  *)
    # The library's own objects, which shows that no set's instructions reach the others.
    make cpu-objects >/dev/null
    for source in src/cpu/*.cpp src/cpu/isa/*.cpp; do
      object=build/cpu/src/cpu/CMakeFiles/turnout_cpu.dir/${source#src/cpu/}.o
      [ ! -f "$object" ] || cp "$object" "$build"
    done
    build_files -O2 src/core/*.cpp tests/cpu/check_kernels.cpp
    ;;
esac
$compiler -fopenmp -rdynamic "$build"/*.o -ldl -o "$build/program"

# Usage: run_table SELECTION COMMAND PYTEST-ARGUMENT...
run_table() {
  selection=$1 command=$2
  shift 2
  OMP_WAIT_POLICY=passive "$python" -m pytest -q -m cpu -k "$selection" --runner "$command" \
    --numprocesses "${JOBS:-1}" tests/ops "$@"
}

case $mode in
  neon)
    # The largest cases take seven minutes in emulated floating point. `-k cpu-neon` adds them.
    large="its_batch[ or many_tiles or no_hidden_cap or (many_stripes and (gated or -float16))"
    run_table "cpu-neon and (aint8 or not ($large))" \
      "qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 $build/program" "$@"
    ;;
  amx-model) run_table cpu-amx "$build/program" "$@" ;;
  old-x86)
    qemu-x86_64 -cpu qemu64 "$build/program"
    qemu-x86_64 -cpu max,-avx512f "$build/program" avx2
    ;;
  *) "$build/program" "$@" ;;
esac
