# shellcheck shell=bash disable=SC2034
# What the scripts here share. Each takes a configured build folder, and works in a temporary one.
set -euo pipefail
unset LD_LIBRARY_PATH LibTorch_ROOT CMAKE_PREFIX_PATH CMAKE_BUILD_TYPE CXXFLAGS

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
checkout=$(realpath "$here/../..")
build=$(realpath "$1")
work=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work"' EXIT
cd "$work"

cached() { sed -n "s/^$2:[A-Z]*=//p" "$1/CMakeCache.txt"; }
libtorch=$(dirname "$(dirname "$(cached "$build" LibTorch_LIBRARY)")")
CXX=$(cached "$build" CMAKE_CXX_COMPILER)
export CXX

fail() { echo "FAILED: $*" >&2 && exit 1; }

# says TEXT COMMAND...: the command succeeds, and prints the text.
says() {
  "${@:2}" >log 2>&1 || fail "${*:2}: $(<log)"
  [[ $(tr -s ' \n' ' ' <log) == *"$1"* ]] || fail "${*:2} does not say '$1', but: $(<log)"
}
succeeds() { says "" "$@"; }

# refuses TEXT COMMAND...: the command fails, and prints the text.
refuses() {
  if "${@:2}" >log 2>&1; then fail "${*:2} succeeds"; fi
  [[ $(tr -s ' \n' ' ' <log) == *"$1"* ]] || fail "${*:2} does not say '$1', but: $(<log)"
}

# Copies one of the projects here into the temporary folder.
copy_project() { cp -r "$here/$1" . && cp "$here/main.cpp" "$1"; }
