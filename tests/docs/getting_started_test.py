"""Follows getting-started.md, with its config, its program and its `tessera` commands.

Usage: getting_started_test.py TESSERA PROGRAM
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from manual import ROOT, blocks_in, read_page, tessera_commands


class GettingStarted(unittest.TestCase):
    def setUp(self):
        page = [read_page(ROOT / "docs/getting-started.md")]
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "ds_config.json").write_text(blocks_in("json", page)[0].text)
        (self.folder / "build").mkdir()
        (self.folder / "build/my_trainer").symlink_to(PROGRAM)
        self.commands = [c for block in blocks_in("sh", page) for _, c in tessera_commands(block)]

    def tessera(self, arguments):
        # On the CPU, since a machine may have fewer GPUs than the page has ranks.
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run(
            [TESSERA, *arguments],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def train(self, arguments):
        """The losses that it prints, by step."""
        lines = re.findall(r"^step (\d+): loss (\S+)$", self.tessera(arguments), re.MULTILINE)
        return {int(step): float(loss) for step, loss in lines}

    def test_it_learns_resumes_on_other_ranks_and_exports(self):
        check, train, resume, export = self.commands
        self.assertIn("is valid", self.tessera(check))

        losses = self.train(train)
        self.assertEqual(list(losses), [100, 200, 300])
        self.assertLess(losses[300], 0.05)  # The best constant has 0.5.
        self.assertEqual(len(list(self.folder.glob("checkpoints/global_step300/rank*"))), 2)

        losses = self.train(resume)
        self.assertEqual(list(losses), [400, 500])
        self.assertLess(losses[500], 0.05)
        tags = sorted(tag.name for tag in self.folder.glob("checkpoints/global_step*"))
        self.assertEqual(tags, ["global_step400", "global_step500"])

        self.tessera(export)
        weights = (self.folder / "model.safetensors").read_bytes()
        header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        self.assertEqual(header["hidden.weight"]["shape"], [64, 1])


if __name__ == "__main__":
    TESSERA, PROGRAM = (Path(path).resolve() for path in sys.argv[1:3])
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
