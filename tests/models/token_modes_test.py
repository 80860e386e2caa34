"""Who may read the file that tools/make_tokens.py writes. A stand-in replaces the tokenizer."""

import contextlib
import io
import os
import stat
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[2] / "tools"))
import make_tokens  # noqa: E402


class Modes(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.umask, os.umask(0o022))
        self.folder = Path(folder.name)
        self.output = self.folder / "out.tokens"

    def mode_after(self, *modes, group=-1):
        inputs = [self.folder / f"{i}.txt" for i in range(len(modes))]
        for path, mode in zip(inputs, modes):  # noqa: B905
            path.write_text("text")
            path.chmod(mode)
            os.chown(path, -1, group)
        encoder = mock.Mock(vocab=9, start=[], document=lambda _: [[1, 2, 3]], runs=lambda _: [])
        words = ["make_tokens.py", "--model", "m", "--output", self.output, *inputs]
        with (
            mock.patch("sys.argv", list(map(str, words))),
            mock.patch.object(make_tokens, "Encoder", return_value=encoder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            self.assertEqual(make_tokens.main(), 0)
        return stat.S_IMODE(self.output.stat().st_mode)

    def test_is_as_private_as_its_most_private_input(self):
        for modes, expected in [([0o777], 0o644), ([0o644, 0o600], 0o600), ([0o440], 0o640)]:
            self.assertEqual(self.mode_after(*modes), expected)
            self.output.unlink()

    def test_keeps_the_mode_of_the_file_that_it_replaces(self):
        for mode in (0o600, 0o664):
            self.output.touch()
            self.output.chmod(mode)
            self.assertEqual(self.mode_after(0o666), mode)

    @unittest.skipUnless(os.geteuid() == 0, "giving a file to another group takes root")
    def test_does_not_give_one_groups_text_to_another(self):
        self.assertEqual(self.mode_after(0o640, group=os.getegid() + 1), 0o600)


if __name__ == "__main__":
    unittest.main()
