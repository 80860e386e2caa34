#!/usr/bin/env bash
# bundle.sh BUILD: packs the GPU tests and the benchmarks into BUILD/bundle, for `./dev bundle`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
build=$1
say() { echo "bundle: $*" >&2; }
if (($# != 1)); then say "it takes no arguments" && exit 2; fi

libraries_of() { ldd "$@" | sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u; }

libraries_of_torch() {
  local torch
  torch=$(sed -n 's/^LibTorch_LIBRARY:FILEPATH=//p' "$build/CMakeCache.txt")
  (echo "$torch" && libraries_of "$torch") | sort -u
}

bundle=$build/bundle
programs=(count_gpus multi_gpu_test kernels_test compute_test bench_kernels bench_nvme)
cmake --build "$build" --target tessera_command "${programs[@]}"
rm -rf "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib"
(cd "$build/bin" && install --strip -t "$bundle/bin" tessera "${programs[@]}")
# Every library but PyTorch's, and those that PyTorch itself needs of the system.
comm -23 <(libraries_of "$bundle"/bin/*) <(libraries_of_torch) |
  xargs -r -d '\n' install --strip -t "$bundle/lib"
install "$root/tests/multi_gpu/run_bundle.sh" "$bundle/run"
mib=$(du -sm "$bundle" | cut -f1)
if ((mib >= 50)); then say "the bundle takes $mib MiB, and must stay under 50" && exit 1; fi
say "packed $mib MiB into $bundle; copy that folder, and start its ./run"
