#!/usr/bin/env bash
# Builds a project that fetches the checkout's last commit, which compiles the whole library.
# shellcheck source=/dev/null disable=SC2154
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

copy_project fetched
cmake -S fetched -B fetched/build -DLibTorch_ROOT="$libtorch" -DURL="file://$checkout" \
  -DCOMMIT="$(git -C "$checkout" rev-parse HEAD)" "${@:2}"
cmake --build fetched/build --target all tessera_command
says "learned on 2 ranks" \
  fetched/build/_deps/tessera-build/bin/tessera launch --ranks 2 -- fetched/build/my_trainer
cat log
