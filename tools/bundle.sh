#!/usr/bin/env bash
# bundle.sh BUILD: builds the GPU checks and packs them into BUILD/bundle, for `./dev bundle`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
build=$1
refuse() { echo "bundle: $*" >&2 && exit 2; }

(($# == 1)) || refuse "it takes no arguments"
[[ -f $build/bundle_programs.txt ]] ||
  refuse "this build has no CUDA kernels or no benchmarks; install nvcc and a CUDA build of" \
    "LibTorch, and leave TESSERA_CUDA and TESSERA_BUILD_BENCHMARKS on"
cmake --build "$build" --target bundle_programs
rm -rf "$build/bundle"
"$root/tests/bundle/pack.sh" "$build" "$build/bundle"
