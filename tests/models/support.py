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


def make_tokens(*arguments, printed=None):
    """Returns the exit status and the errors. A process for each call would take seconds."""
    errors = io.StringIO()
    with (
        mock.patch("sys.argv", ["make_tokens.py", *map(str, arguments)]),
        contextlib.redirect_stdout(printed or io.StringIO()),
        contextlib.redirect_stderr(errors),
    ):
        return tool.main(), errors.getvalue()


def read_records(path):
    """For each record: its ids, the same with IGNORED for those masked, and whether it runs on."""
    data = path.read_bytes()
    magic, version, _, count = struct.unpack_from("<8sIIQ", data)
    assert magic == b"\x89TOKENS\n" and version in (1, 2)
    if version == 1:
        entries, ends = struct.unpack(f"<{count}i", data[24:]), [count + 2**63]
    else:
        (length,) = struct.unpack_from("<Q", data, 24)
        values = struct.unpack(f"<{count}i{length}Q", data[32:])
        entries, ends = values[:count], values[count:]
    records, start = [], 0
    for runs_on, end in (divmod(each, 2**63) for each in ends):
        assert start < end
        own, start = entries[start:end], end
        targets = [IGNORED if entry < 0 else entry for entry in own]
        records.append(([entry % 2**31 for entry in own], targets, bool(runs_on)))
    assert start == count
    return records


def read_tokens(path):
    """The ids, and the same with IGNORED for those that are masked."""
    records = read_records(path)
    return tuple([each for record in records for each in record[side]] for side in (0, 1))


def write_tokens(path, vocab, ids):
    path.write_bytes(b"\x89TOKENS\n" + struct.pack(f"<IIQ{len(ids)}I", 1, vocab, len(ids), *ids))
    return path
