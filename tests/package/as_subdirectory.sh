#!/usr/bin/env bash
# Checks what a parent project without a build type would compile, without compiling it.
# shellcheck source=/dev/null disable=SC2154
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

copy_project probe
succeeds cmake -S probe -B parent -G Ninja -DCHECKOUT="$checkout" -DLibTorch_ROOT="$libtorch" \
  -DTESSERA_CUDA=OFF
ninja -C parent -t commands all >planned

echo "The parent's settings stay its own"
grep -E 'probe\.cpp' planned >own
says "$checkout/include" cat own
refuses "" grep -E -e ' -O|NDEBUG|-Wall|-Wshadow|-fvisibility|-fuse-ld|-fopenmp|hwy|boost' own
[[ -z $(cached parent CMAKE_BUILD_TYPE) ]] || fail "the parent has got a build type"
refuses "" test -e parent/compile_commands.json

echo "It builds an optimised library, and no more"
says " -O2 " grep -F kernels/simd.cpp planned
refuses "" grep -E 'tessera_command|tessera_bench|example_|_test' planned
says "Total Tests: 0" ctest --test-dir parent -N
succeeds cmake --install parent --prefix installed
refuses "" test -e installed
says "bin/tessera" ninja -C parent -t commands tessera_command
