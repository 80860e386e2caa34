#!/usr/bin/env bash
# The exit status of `tessera check`, from the real program, which is the first argument.
set -u
tessera=$1
failures=0

# expect STATUS CONFIG [OPTION...]
expect() {
  "$tessera" check <(echo "$2") "${@:3}"
  local status=$?
  ((status == $1)) && return
  echo "FAILED: exit status $status, not $1, for ${*:2}"
  failures=1
}

expect 0 '{"train_batch_size": 8, "typo": 1}' --ranks 2 --params 1B
expect 2 '{"train_batch_size": 8, "typo": 1}' --strict
expect 2 '{"train_batch_size": 8}' --ranks 3
expect 2 '{"train_batch_size": 8'
expect 2 '{"train_batch_size": 8}' --params many
expect 2 '{"train_batch_size": 8}' --no-such-option
exit "$failures"
