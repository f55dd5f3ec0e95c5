"""Builds the C library under GCC's sanitizers, in build/, and runs `random_programs` on it. Any report is a failure.

python tests/helpers/sanitizing.py address    # AddressSanitizer and UBSan
python tests/helpers/sanitizing.py thread     # ThreadSanitizer
"""

import argparse
import ctypes
import os
import subprocess
import sys
import weakref
from pathlib import Path

ROOT = Path(__file__).parents[2]
SANITIZERS = {"address": ("address,undefined,float-cast-overflow", "libasan.so"), "thread": ("thread", "libtsan.so")}
ENVIRONMENT = {
    # New memory is all NaN, so that reading it before writing spoils a result. Python itself leaks.
    "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=4000000:redzone=256",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
    "OPENBLAS_NUM_THREADS": "1",
}


def build(sanitizer, folder, portable_only):
    options = [f"-DTK_SANITIZE={SANITIZERS[sanitizer][0]}", f"-DTK_PORTABLE_ONLY={portable_only}"]
    options += ["-DCMAKE_C_COMPILER=gcc", "-DCMAKE_C_FLAGS=-Og -g1", "--log-level=ERROR"]
    subprocess.run(["cmake", "-S", ROOT / "native/cpu", "-B", folder, *options], check=True, stdout=sys.stderr)
    subprocess.run(["cmake", "--build", folder, "-j", "2"], check=True, stdout=sys.stderr)
    return folder / "tk.so"


def allocate_apart(sizes, purpose, sparse=False):
    """Sanitizers see no edges in mapped memory, nor between neighbours in it. So each array comes from malloc."""
    import numpy as np

    libc = ctypes.CDLL(None)
    arrays = []
    for size in sizes:
        start = ctypes.c_void_p()
        assert not libc.posix_memalign(ctypes.byref(start), ctypes.c_size_t(64), ctypes.c_size_t(size))
        block = (ctypes.c_uint8 * size).from_address(start.value)
        weakref.finalize(block, libc.free, start)
        arrays.append(np.frombuffer(block, np.uint8))
    return arrays


def check(seeds, tiers):
    """In the sanitized process."""
    from ternkit_cpu import _memory

    _memory.allocate = allocate_apart
    import random_programs
    import ternkit
    from ternkit_cpu import _cache, _executable, _native, _weights

    assert _cache.allocate is _executable.allocate is _weights.allocate is allocate_apart
    for tier in tiers or _native.tiers():
        for seed in seeds:
            print(f"\r{tier}: seed {seed}", end=" ", file=sys.stderr, flush=True)
            random_programs.check(seed, f"cpu:{tier}")
        assert "".join(ternkit.load("default", f"cpu:{tier}", threads=3).generate("And", 3, 0))  # from a mapped file
        print(f"{tier}: {len(seeds)} programs, no report", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sanitizer", choices=SANITIZERS)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=600, help="how many seeds")
    parser.add_argument("--tier", action="append", help="only this one, of those that the processor runs")
    parser.add_argument("--portable-only", action="store_true", help="build one tier, which is much quicker")
    parser.add_argument("--folder", type=Path, help="where to build")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        return check(range(given.first, given.first + given.count), given.tier)
    library = build(given.sanitizer, given.folder or ROOT / "build" / given.sanitizer, given.portable_only)
    runtime = subprocess.check_output(["gcc", f"-print-file-name={SANITIZERS[given.sanitizer][1]}"], text=True).strip()
    environment = os.environ | ENVIRONMENT | {"LD_PRELOAD": runtime, "TERNKIT_CPU_LIBRARY": str(library)}
    return os.execve(sys.executable, [sys.executable, *sys.argv, "--inside"], environment)


if __name__ == "__main__":
    main()
