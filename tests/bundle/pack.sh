#!/usr/bin/env bash
# pack.sh BUILD FOLDER: makes FOLDER a bundle of the programs that BUILD has built.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
build=$1
bundle=$2

# Lines of "NAME PATH".
libraries_of() { ldd "$@" | sed -n 's/^\s*\(\S*\) => \(.*\) (0x.*/\1 \2/p' | sort -u; }

torch=$(sed -n 's/^LibTorch_LIBRARY:FILEPATH=//p' "$build/CMakeCache.txt")
mapfile -t programs <"$build/bundle_programs.txt"
mkdir "$bundle" "$bundle"/{bin,lib,checks,peers}
install --strip -t "$bundle/bin" "${programs[@]}"
# Every library but PyTorch's, and those that PyTorch itself needs.
theirs=$(basename "$torch" && libraries_of "$torch" | cut -d' ' -f1)
libraries_of "${programs[@]}" | while read -r name path; do
  grep -qxF "$name" <<<"$theirs" || install --strip "$path" "$bundle/lib/$name"
done
install -m 644 -t "$bundle/checks" "$here"/*.py
install -m 644 -t "$bundle/peers" "$here"/../benchmarks/peers/*.{py,json}
rm "$bundle"/*/*_test.py "$bundle/peers/main.py"
install "$here/run.sh" "$bundle/run"
(git -C "$here" describe --always --dirty 2>/dev/null || echo unknown) >"$bundle/commit"

mib=$(du -sm --apparent-size "$bundle" | cut -f1)
if ((mib >= 50)); then echo "bundle: it takes $mib MiB, and must stay under 50" >&2 && exit 1; fi
echo "bundle: packed $mib MiB into $bundle; copy that folder, and see its ./run --help" >&2
