#!/bin/sh
# The `run` of a bundle. See `./run --help`.
here=$(cd "$(dirname "$0")" && pwd -P) || exit
export PYTHONPATH="$here/peers${PYTHONPATH:+:$PYTHONPATH}"
exec python3 "$here/checks/main.py" "$@"
