"""One of four ranks that call the mock itself: split_rank.py ID. Prints what it finds."""

import ctypes
import os
import sys


class Id(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_char * 128)]


def place_in(comm):
    rank, size = ctypes.c_int(), ctypes.c_int()
    mock.ncclCommUserRank(comm, ctypes.byref(rank))
    mock.ncclCommCount(comm, ctypes.byref(size))
    return f"{rank.value}/{size.value}"


mock = ctypes.CDLL("libcuda.so.1")
rank = int(os.environ["RANK"])
whole, part = ctypes.c_void_p(), ctypes.c_void_p()
if mock.ncclCommInitRank(ctypes.byref(whole), 4, Id(sys.argv[1].encode()), rank) != 0:
    sys.exit(1)
# Ranks 0 and 2 in reverse, rank 1 alone, and rank 3 in none.
mock.ncclCommSplit(whole, [0, 1, 0, -1][rank], -rank, ctypes.byref(part), None)
print(place_in(part) if part else "none", file=sys.stderr)
