"""libtessera exports nothing of its own but what include/tessera declares.

Usage: exports_test.py LIBRARY NM COMPILER

Other projects' templates, inline functions and type information are exported too, as their headers
demand. Those are weak symbols, which the loader merges with a program's copies.
"""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HEADERS = Path(__file__).resolve().parents[2] / "include/tessera"
WEAK = "uVW"
TOOLCHAIN = re.compile(r"_(init|fini|edata|end|_bss_start)$|__odr_asan")
# A mangled name in the namespace, or its vtable, type information, thunk, guard or local variable.
OWN = re.compile(r"_Z(?:T[VISTCHW]|GV|T[hv][n\d_]+)?Z?N[KRO]*7tessera(?:6detail)?")
MARKED = re.compile(r"(?:class|struct) TESSERA_API (\w+)|TESSERA_API [^;({]*?(\w+)(?:<<)?\(")


def declarations():
    """For each class and function that is marked TESSERA_API, the words of its headers."""
    words = {}
    for header in HEADERS.glob("*.h"):
        code = re.sub(r"//.*|#.*", "", header.read_text())
        for match in MARKED.finditer(code):
            words.setdefault(match[1] or match[2], set()).update(re.findall(r"\w+", code))
    return words


def names_in(mangled):
    """["Engine", "step"] for "6Engine4stepEv". Operators and constructors have no name there."""
    names = []
    while length := re.match(r"\d+", mangled):
        end = length.end() + int(length[0])
        names.append(mangled[length.end() : end])
        mangled = mangled[end:]
    return names


def undeclared(library):
    def symbols(*options):
        command = [NM, "--dynamic", "--defined-only", "--no-sort", *options, library]
        lines = subprocess.check_output(command, text=True).splitlines()
        return [line.split(maxsplit=2)[1:] for line in lines]

    declared = declarations()
    found = []
    for (kind, symbol), (_, readable) in zip(symbols(), symbols("--demangle"), strict=True):
        if own := OWN.match(symbol):
            outer, *members = names_in(symbol[own.end() :]) or ["operator"]
            allowed = outer in declared and declared[outer].issuperset(members)
        else:
            allowed = kind in WEAK or TOOLCHAIN.match(symbol)
        if not allowed:
            found.append(readable)
    return sorted(found)


class Exports(unittest.TestCase):
    maxDiff = None

    def test_the_library_exports_only_its_public_surface(self):
        self.assertEqual(undeclared(LIBRARY), [])

    def test_leaks_are_found(self):
        source = """
            namespace tessera {
            struct Engine { void step(); void secret(); };
            void Engine::step() {}
            void Engine::secret() {}
            namespace zero { template <class T> void leak() {} template void leak<int>(); }
            }
            extern "C" void of_a_static_library() {}
        """
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "leaky.so")
            command = [COMPILER, "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
            subprocess.run(command, input=source, text=True, check=True)
            self.assertEqual(
                undeclared(library),
                [
                    "of_a_static_library",
                    "tessera::Engine::secret()",
                    "void tessera::zero::leak<int>()",
                ],
            )


if __name__ == "__main__":
    LIBRARY, NM, COMPILER = sys.argv[1:4]
    unittest.main(argv=sys.argv[:1] + sys.argv[4:])
