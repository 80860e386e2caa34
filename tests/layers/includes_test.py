"""The project passes tools/layers.py, and a tree that breaks one of its rules does not."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADERS = [
    "include/tessera/engine.h",
    "include/tessera/error.h",
    "include/tessera/trainer.h",
    "kernels/a.h",
    "offload/a.h",
    "zero/a.h",
    "engine/a.h",
    "integrations/a.h",
    "tests/a.h",
]


def check(root):
    command = [sys.executable, ROOT / "tools/layers.py", root]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def check_tree(includes):
    """Checks a tree of empty headers, and files that each have one #include on their line 2."""
    with tempfile.TemporaryDirectory() as root:
        for name in (*HEADERS, *includes):
            file = Path(root, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"\n#include {includes[name]}\n" if name in includes else "")
        return check(root)


class Includes(unittest.TestCase):
    def test_the_project_keeps_its_layers(self):
        status, report = check(ROOT)
        self.assertEqual(status, 0, "\n" + report)

    def test_what_points_down_passes(self):
        includes = {
            "zero/b.cpp": '"kernels/a.h"',
            "kernels/b.cu": '"tessera/error.h"',
            "engine/b.cpp": "<nlohmann/json.hpp>",
            "include/tessera/task.h": '"tessera/engine.h"',
            "include/tessera/world.h": "<ATen/core/Tensor.h>",
            "integrations/examples/b.cpp": "<tessera/trainer.h>",
            "tests/b.cpp": '"engine/a.h"',
        }
        self.assertEqual(check_tree(includes), (0, "6 includes in 14 files are in order\n"))

    def test_each_violation_is_named_with_its_line(self):
        cases = {
            "kernels/cuda/b.cu": ('"offload/a.h"', "kernels may not depend on offload"),
            "offload/b.cpp": ("<zero/a.h>", "offload may not depend on zero"),
            "zero/b.h": ('"../engine/a.h"', "zero may not depend on engine"),
            "zero/c.h": ('"tessera/engine.h"', "zero may not depend on engine"),
            "zero/d.h": ("<nlohmann/json.hpp>", "JSON stops at engine/"),
            "engine/b.cpp": ('"integrations/a.h"', "engine may not depend on integrations"),
            "engine/c.cpp": ('"tessera/trainer.h"', "engine may not depend on integrations"),
            "integrations/b.cpp": ('"tests/a.h"', "may not depend on tests/"),
            "integrations/examples/b.cpp": ('"engine/a.h"', "without the private headers"),
            "include/tessera/b.h": ('"kernels/a.h"', "without the private headers"),
            "include/tessera/c.h": ("<boost/any.hpp>", "no library but LibTorch"),
            "include/tessera/d.h": ("<nlohmann/json.hpp>", "no library but LibTorch"),
            "include/tessera/world.h": ('"tessera/engine.h"', "zero may not depend on engine"),
        }
        status, report = check_tree({file: header for file, (header, _) in cases.items()})
        self.assertEqual((status, len(report.splitlines())), (1, len(cases)), report)
        for file, (header, rule) in cases.items():
            self.assertRegex(report, f"(?m)^{file}:2: includes {header[1:-1]}, but .*{rule}")

    def test_every_cycle_is_named(self):
        ring = {"zero/x.h": '"zero/y.h"', "zero/y.h": '"z.h"', "zero/z.h": '"zero/x.h"'}
        status, report = check_tree({**ring, "engine/x.h": '"engine/x.h"'})
        self.assertEqual((status, len(report.splitlines())), (1, 2), report)
        for link in ("x.h -> zero/y.h", "y.h -> zero/z.h", "z.h -> zero/x.h", "x.h -> engine/x.h"):
            self.assertIn(link, report)

    def test_a_cycle_between_the_engines_folders_is_named_with_its_lines(self):
        one_way = {"engine/x/a.h": "<map>", "engine/y/a.h": '"engine/x/a.h"'}
        self.assertEqual(check_tree(one_way)[0], 0)
        status, report = check_tree({**one_way, "engine/x/b.cpp": '"engine/y/a.h"'})
        self.assertEqual((status, len(report.splitlines())), (1, 1), report)
        for part in ("engine/x -> engine/y", "engine/x/b.cpp:2: includes", "engine/y/a.h:2: inc"):
            self.assertIn(part, report)

    def test_a_part_of_the_engine_may_not_refer_back_to_it(self):
        includes = {"engine/b.cpp": '"engine/x/a.h"', "engine/x/a.h": '"engine/a.h"'}
        self.assertIn("engine/x -> engine", check_tree(includes)[1])

    def test_a_folder_without_sources_does_not_pass(self):
        self.assertEqual(check(ROOT / "docs")[0], 2)


if __name__ == "__main__":
    unittest.main()
