#!/usr/bin/env bash
# The `run` of a bundle: the GPU tests and the benchmarks, in under ten minutes.
set -uo pipefail

readonly limit_seconds=570
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
refuse() { echo "run: $*" >&2 && exit 2; }

least=0
if (($#)); then
  [[ $# == 2 && $1 == --gpus && $2 =~ ^[1-9][0-9]{0,3}$ ]] ||
    refuse "usage: run [--gpus N], which fails with fewer; TMPDIR names the disk to swap to"
  least=$2
fi

torch=${LIBTORCH:-$(python3 -c 'import importlib.util as u
print(u.find_spec("torch").submodule_search_locations[0])' 2>/dev/null)}
[[ -f $torch/lib/libtorch.so ]] ||
  refuse "found no PyTorch; put a python3 that has it on PATH, or set LIBTORCH to its folder"
export LD_LIBRARY_PATH=$torch/lib:$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PATH=$here/bin:$PATH
gpus=$(count_gpus) || refuse "the bundle does not load; it needs the PyTorch that it was built with"
if ((gpus < least)); then echo "run: --gpus asks for $least, and LibTorch sees $gpus" >&2 && exit 1; fi
scratch=$(mktemp -d) || refuse "point TMPDIR at a folder that you can write to"
trap 'rm -rf "$scratch"' EXIT

summary=()
status=0
# part NAME GPUS_NEEDED SECONDS COMMAND...
part() {
  local start=$SECONDS left=$((limit_seconds - SECONDS)) verdict=passed
  if ((gpus < $2)); then summary+=("SKIPPED  $1: no GPU") && return; fi
  echo "== $1"
  ((left > 0)) && timeout --kill-after=10 $((left < $3 ? left : $3)) "${@:4}" || verdict=FAILED
  [[ $verdict == passed ]] || status=1
  summary+=("$verdict   $1 ($((SECONDS - start)) s)")
}

part "kernels" 0 60 kernels_test --gtest_brief=1
part "kernels on tensors" 0 60 compute_test --gtest_brief=1
part "parity, one rank per GPU" 1 150 multi_gpu_test --ranks "$gpus"
if ((gpus == 1)); then part "parity, two NCCL ranks on one GPU" 1 150 multi_gpu_test --ranks 2; fi
part "offload benchmark" 0 90 \
  tessera bench offload --ranks $((gpus > 1 ? gpus : 1)) --nvme-path "$scratch"

cat >"$scratch/7b.json" <<'JSON'
{"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true},
 "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
JSON
part "a 7B-shaped GPT with CPU offload" 1 200 \
  tessera train --config "$scratch/7b.json" --data "$here/run" --output "$scratch/7b" --steps 5 \
  --model gpt:layers=32,width=4096,heads=32,vocab=32000 --seq-len 1024 --ranks "$gpus"
part "NVMe benchmark" 0 240 bench_nvme "$scratch"
part "kernel benchmark" 0 120 bench_kernels

printf '\n%s physical GPU(s)\n' "$gpus"
printf '%s\n' "${summary[@]}"
exit "$status"
