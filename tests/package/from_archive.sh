#!/usr/bin/env bash
# Makes the archive, unpacks it elsewhere, and uses it as a user would.
# shellcheck source=/dev/null disable=SC2154
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

archive=$("$checkout/tools/package.sh" "$build" "$work")
prefix="$work/some place"
mkdir "$prefix"
tar -xf "$archive" -C "$prefix" --strip-components 1
configure() { cmake -S "$1" -B "$1/build" -DCMAKE_PREFIX_PATH="$prefix" "${@:2}"; }

echo "It is whole, and leans on neither the checkout nor the packages that built it"
says "LibTorch 2." cat "$prefix/README.txt"
succeeds python3 -m json.tool "$prefix/share/tessera/config.schema.json"
says "--model" "$prefix/bin/tessera-make-tokens" --help
succeeds test -x "$prefix/bin/tessera-export-model"
succeeds test -f "$prefix/share/doc/tessera/docs/install.md"
private='boost|nlohmann|hwy|gloo|engine|zero|offload|kernels|integrations'
refuses "" grep -rE "#include .($private)/" "$prefix/include"
says "$prefix/bin/../lib" ldd "$prefix/bin/tessera"
refuses "" grep -F "$build/lib" <(ldd "$prefix/bin/tessera")

echo "A ten-line project trains on 2 ranks"
copy_project installed
succeeds configure installed
succeeds cmake --build installed/build
says "learned on 2 ranks" "$prefix/bin/tessera" launch --ranks 2 -- installed/build/my_trainer

echo "Another version of LibTorch, or none, is refused"
mkdir -p old/lib old/include/{ATen,torch/headeronly}
touch old/lib/lib{torch,torch_cpu,c10}.so old/include/ATen/ATen.h
printf '#define TORCH_VERSION_%s\n' 'MAJOR 2' 'MINOR 9' 'PATCH 1' \
  >old/include/torch/headeronly/version.h
copy_project probe
refuses "old/lib is 2.9.1. Pass -DLibTorch_ROOT" configure probe -DLibTorch_ROOT="$work/old"
refuses "there is none in $work/typo" configure probe -DLibTorch_ROOT="$work/typo"
refuses "'old' is 2.9.1" "$prefix/bin/tessera-use-libtorch" old
refuses "no LibTorch in 'typo'" "$prefix/bin/tessera-use-libtorch" typo

# all_from FOLDER PROGRAM: the program loads LibTorch from there, and from nowhere else.
all_from() {
  ldd "$2" | grep -E '^\s*lib(torch|c10)' >loaded
  refuses "" grep -vF "=> $1" loaded
}

echo "A LibTorch in another place serves a program, and the command"
ln -s "$libtorch" "their torch"
succeeds configure probe -DLibTorch_ROOT="$work/their torch"
succeeds cmake --build probe/build
succeeds probe/build/probe
all_from "$work/their torch" probe/build/probe
succeeds "$prefix/bin/tessera-use-libtorch" "their torch"
says "tessera " "$prefix/bin/tessera" --version
all_from "$prefix" "$prefix/bin/tessera"

echo "A second LibTorch from find_package(Torch) is refused"
refuses "at the same LibTorch" configure probe -DTORCH_LIBRARY="$work/old/lib/libtorch.so"
