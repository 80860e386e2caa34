#!/usr/bin/env bash
# rehearse.sh BUILD TORCH_LIB: packs a bundle, and rehearses both of its parts on the mock.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
build=$1
# The folder of packages, if this LibTorch is part of a wheel for the python3 at hand.
PYTHONPATH=$(realpath "$2/../..")
export PYTHONPATH
ending=$(python3 -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
[[ -f $PYTHONPATH/torch/_C$ending ]] || exit 77

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$here/pack.sh" "$build" "$folder/a bundle"
unset CUDA_VISIBLE_DEVICES
export MOCK_DEVICES=1 MOCK_OUT=$folder/counts MOCK_COPY_LIMIT=1000000000
run=("$here/../cuda_mock/run" "$build/cuda_mock" "$folder/a bundle/run" --output "$folder")

for part in correctness speed; do
  "${run[@]}" "$part" --rehearse || { cat "$folder/$part.log" && exit 1; }
  if grep -w passed "$folder/$part".{md,json}; then exit 1; fi
  # A peer's failure does not show in the exit status.
  if grep -E 'FAILED|TIMED OUT' "$folder/$part.md"; then cat "$folder/$part.log" && exit 1; fi
done
