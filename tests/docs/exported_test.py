"""Follows exported.md from the Python model to its trained weights.

Usage: exported_test.py TESSERA PROGRAM
"""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from manual import ROOT, blocks_in, read_page, tessera_commands

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
SAFETENSORS = next(CACHE.glob("tessera/readers-1/lib/*/site-packages/safetensors"), None)


class FromPythonAndBack(unittest.TestCase):
    def run_there(self, *command):
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=120
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def test_the_model_learns(self):
        page = [read_page(ROOT / "docs/exported.md")]
        model, export, load = (block.text for block in blocks_in("python", page))
        ((_, launch),) = tessera_commands(blocks_in("sh", page)[0])
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "model.py").write_text(model)
        (self.folder / "ds_config.json").write_text(blocks_in("json", page)[0].text)
        for package in ("safetensors", "packaging"):
            (self.folder / package).symlink_to(SAFETENSORS.with_name(package))
        (self.folder / "build").mkdir()
        (self.folder / "build/my_trainer").symlink_to(PROGRAM)

        self.run_there(sys.executable, "-c", export)
        self.run_there(TESSERA, *launch)
        loss = float(self.run_there(sys.executable, "-c", load).removeprefix("loss"))
        self.assertLess(loss, 0.05)  # The best constant has 0.5.


if __name__ == "__main__":
    if SAFETENSORS is None:
        print("skipped: there is no safetensors; ./dev test installs it")
        sys.exit(77)
    TESSERA, PROGRAM = (Path(path).resolve() for path in sys.argv[1:3])
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
