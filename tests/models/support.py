"""What the Python tests of ./dev models share."""

import contextlib
import io
import struct
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import transformers

sys.path.append(str(Path(__file__).parents[2] / "tools"))
import make_tokens as tool  # noqa: E402

IGNORED = -100

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def download(name, weights=True):
    patterns = [
        "*config.json",
        "tokenizer.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
    ]
    patterns += ["model.safetensors"] if weights else []
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def make_tokens(*arguments):
    """Returns the exit status and the errors. A process for each call would take seconds."""
    errors = io.StringIO()
    with (
        mock.patch("sys.argv", ["make_tokens.py", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(errors),
    ):
        return tool.main(), errors.getvalue()


def read_tokens(path):
    """The ids, and the same with IGNORED for those that are masked."""
    entries = [entry for (entry,) in struct.iter_unpack("<i", path.read_bytes()[24:])]
    return [entry % 2**31 for entry in entries], [IGNORED if e < 0 else e for e in entries]


def write_tokens(path, vocab, ids):
    path.write_bytes(b"\x89TOKENS\n" + struct.pack(f"<IIQ{len(ids)}I", 1, vocab, len(ids), *ids))
    return path
