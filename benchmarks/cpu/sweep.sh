#!/bin/sh
# Builds sweep.cpp with g++ alone and runs it on the arguments. With none, it checks every
# instruction set of this CPU, then times the best two on one core and on all.
set -eu
cd "$(dirname "$0")/../.."
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
flags="-std=c++20 -O3 -fopenmp -ffp-contract=off -fno-trapping-math -Iinclude -Isrc"

mkdir "$build/library"
g++ $flags -march=native -c benchmarks/cpu/ceilings.cpp -o "$build/ceilings.o"
{
  for file in src/cpu/isa/a*.cpp src/cpu/isa/portable.cpp src/cpu/*.cpp src/core/tuning.cpp; do
    echo "$file -o $build/library/$(basename "$file").o"
  done
  echo "benchmarks/cpu/sweep.cpp -o $build/sweep.o"
  echo "tests/cpu/check_kernels.cpp -o $build/check.o"
} | xargs -P "${JOBS:-$(nproc)}" -L 1 g++ $flags -c
g++ -fopenmp "$build"/library/*.o "$build/sweep.o" "$build/ceilings.o" -o "$build/sweep"
g++ -fopenmp "$build"/library/*.o "$build/check.o" -o "$build/check"

if [ $# -gt 0 ]; then
  "$build/sweep" "$@"
  exit
fi

lscpu | grep -E 'Model name|Thread|^CPU\(s\)|^L[23]'
passed= status=0
for set in $("$build/check" | sed -n 's/.*available: \(.*\))/\1/p' | tr -d ,); do
  if "$build/check" "$set"; then passed="$passed $set"; else status=1; fi
done
best=$(echo $passed | tr ' ' '\n' | tail -2 | paste -sd,)
[ -n "$best" ] || exit 1
"$build/sweep" set="$best" rounds=3 threads="1,$(nproc)" model=qwen3,granite format=int4/int8
"$build/sweep" set="$best" rounds=3 tokens=1,64,512 format=bf16,int8/int8,int4,mxfp4
exit $status
