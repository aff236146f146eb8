#!/bin/sh
# Builds check_kernels.cpp and runs it on instruction sets that this machine may lack.
#
#   run.sh neon        Arm, under qemu-user (Debian: g++-aarch64-linux-gnu qemu-user)
#   run.sh old-x86     x86-64 without AVX, and with AVX2 alone, under qemu-user
#   run.sh amx-model   the AMX kernels over a model of the instructions; needs AVX-512 with BF16
#   run.sh native SET...
set -eu
cd "$(dirname "$0")/../.."
mode=$1
shift
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

compiler=${CXX:-g++}
isa="avx2 avx512 amx amx_permission"
case $mode in
  neon) compiler=aarch64-linux-gnu-g++ isa=neon ;;
  amx-model) isa="avx2 avx512" ;;
esac
compile="$(command -v ccache || true) $compiler -std=c++20 -O2 -fopenmp -ffp-contract=off"
compile="$compile -Wall -Werror -Iinclude -Isrc -c"

{
  ls src/cpu/*.cpp src/core/tuning.cpp tests/cpu/check_kernels.cpp
  for name in portable $isa; do echo "src/cpu/isa/$name.cpp"; done
} | xargs -P "${JOBS:-1}" -I{} sh -c "$compile {} -o $build/\$(basename {}).o"
if [ "$mode" = amx-model ]; then
  $compile -include tests/cpu/amx_model.h src/cpu/isa/amx.cpp -o "$build/amx.o"
fi
$compiler -fopenmp "$build"/*.o -o "$build/check"

case $mode in
  neon) qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 "$build/check" portable neon ;;
  old-x86)
    qemu-x86_64 -cpu qemu64 "$build/check"
    qemu-x86_64 -cpu max,-avx512f "$build/check" avx2
    ;;
  amx-model) "$build/check" amx ;;
  *) "$build/check" "$@" ;;
esac
