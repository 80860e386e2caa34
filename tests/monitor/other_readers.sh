#!/usr/bin/env bash
set -euo pipefail

python=${XDG_CACHE_HOME:-$HOME/.cache}/tessera/readers-1/bin/python
if ! "$python" -c 'import tensorboard, safetensors' 2>/dev/null; then
  echo "skipped: $python lacks tensorboard or safetensors; ./dev test installs them"
  exit 77
fi
exec "$python" "$(dirname "$0")/other_readers.py" "$@"
