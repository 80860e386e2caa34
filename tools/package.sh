#!/usr/bin/env bash
# package.sh BUILD OUTPUT: packs a finished build into an archive in OUTPUT, and prints its path.
set -euo pipefail

readonly build=$1 output=$2
name=$(<"$build/install/archive_name")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
readonly prefix=$stage/$name

DESTDIR='' cmake --install "$build" --prefix "$prefix" --strip >/dev/null
cp "$build/install/README.txt" "$prefix"

libraries_of() { ldd "$@" | sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u; }

# It brings every library but LibTorch's, and those that LibTorch itself needs of the system.
library=$(find "$prefix" -name libtessera.so)
torch=$(sed -n 's/^LibTorch_LIBRARY:FILEPATH=//p' "$build/CMakeCache.txt")
provided=$( (echo "$torch" && libraries_of "$torch") | sed 's|.*/||')
needed=$(libraries_of "$library" "$prefix/bin/tessera")
while read -r file; do
  if grep -qxF "${file##*/}" <<<"$provided"; then continue; fi
  install -D -m 644 -t "${library%/*}/tessera" "$file"
  if owner=$(dpkg-query -S "*/${file##*/}" 2>/dev/null) &&
    [[ -f /usr/share/doc/${owner%%:*}/copyright ]]; then
    install -D -m 644 "/usr/share/doc/${owner%%:*}/copyright" \
      "$prefix/share/doc/tessera/licenses/${owner%%:*}"
  else
    echo "package: found no licence for $file; add it before you pass the archive on" >&2
  fi
done <<<"$needed"

tar -C "$stage" --owner=0 --group=0 --sort=name -czf "$stage/archive" "$name"
mv "$stage/archive" "$output/$name.tar.gz"
echo "$output/$name.tar.gz"
