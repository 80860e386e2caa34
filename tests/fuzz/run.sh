#!/usr/bin/env bash
# run.sh BUILD_DIR [TARGET...] [--seconds N]: builds the fuzzers and runs them in turn, by default
# all of them for a minute each. What they learn is kept under BUILD_DIR/fuzz for the next run.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
out=$(realpath -m "$1/fuzz")
shift
mapfile -t known < <(ls "$here/seeds")
targets=()
seconds=60

refuse() { echo "fuzz: $*" >&2 && exit 2; }

while (($#)); do
  if [[ $1 == --seconds ]]; then
    [[ ${2:-} =~ ^[1-9][0-9]{0,6}$ ]] || refuse "--seconds takes a number from 1 to 9999999"
    seconds=$2
    shift
  elif [[ $1 =~ ^[a-z]+$ && -d $here/seeds/$1 ]]; then
    targets+=("$1")
  else
    refuse "no target '$1'; choose from: ${known[*]}"
  fi
  shift
done
((${#targets[@]})) || targets=("${known[@]}")

cmake -S "$here/libfuzzer" -B "$out" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-14 >&2
cmake --build "$out" --parallel "${TESSERA_JOBS:-$(nproc)}" --target "${targets[@]}" >&2

# The targets write a file for each input, so memory is the best place for them.
scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# This sanitizer can fail to start under the address randomisation of recent kernels.
fixed=(setarch -R)
"${fixed[@]}" true 2>/dev/null || fixed=()
# Recording where each block was allocated is slow, and repeating a fault shows it.
export ASAN_OPTIONS="malloc_context_size=0 ${ASAN_OPTIONS:-}"
export UBSAN_OPTIONS="print_stacktrace=1 ${UBSAN_OPTIONS:-}"

# Words of JSON and Hjson, those in the target's seeds, and for a config every key and choice.
dictionary_of() {
  local sources=("$here/seeds/$1"/*)
  [[ $1 != config ]] || sources+=("$here/../../docs/config.schema.json")
  cat "$here/words.dict"
  grep -aoh '"[A-Za-z0-9_./]\{2,60\}"' "${sources[@]}" | sort -u || true
}

failed=()
for target in "${targets[@]}"; do
  log=$out/$target.log
  mkdir -p "$out/corpus/$target"
  longest=$(($(stat -c %s "$here/seeds/$target"/* | sort -n | tail -n 1) + 4096))
  dictionary_of "$target" >"$out/$target.dict"
  echo "fuzz: $target for $seconds s; the log is $log" >&2
  if TMPDIR=$scratch "${fixed[@]}" "$out/bin/$target" \
    -max_total_time="$seconds" -timeout=10 -max_len="$longest" -dict="$out/$target.dict" \
    -artifact_prefix="$out/$target-" "$out/corpus/$target" "$here/seeds/$target" 2>"$log"; then
    echo "$target: $(grep '^Done' "$log"), no fault"
  else
    grep -v '^#[0-9]' "$log" | tail -n 60 >&2
    echo "$target: a fault; to repeat it, give the file named above to $out/bin/$target"
    failed+=("$target")
  fi
done
((${#failed[@]} == 0))
