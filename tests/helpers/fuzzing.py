"""Fuzzes one of `fuzz_targets` with atheris. The corpus, and any input that fails, stay in build/fuzz/TARGET.

python tests/helpers/fuzzing.py TARGET [-max_total_time=600] [libFuzzer's other flags, or an input to repeat]
"""

import contextlib
import importlib
import logging
import operator
import pkgutil
import random
import shutil
import sys
import warnings
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np

import fuzz_targets

TARGETS = [module.name for module in pkgutil.iter_modules(fuzz_targets.__path__)]
PACKAGES = ["ternkit", "ternkit_gguf", "ternkit_hf", "ternkit_onnx", "ternkit_torch"]
CAPS = ["-timeout=20", "-rss_limit_mb=2048"]  # for one input; more counts as a failure


class PlainFinder:
    """atheris cannot see through an editable install's loaders."""

    @staticmethod
    def find_spec(name, path, target=None):
        return PathFinder.find_spec(name, path) if name.partition(".")[0] in PACKAGES else None


def load(name):
    return importlib.import_module(f"fuzz_targets.{name}")


def attempt(target, data, folder):
    """Whether the input was taken. A warning counts as a failure, since a user would see it beside the one line."""
    from ternkit import TernkitError

    with warnings.catch_warnings(action="error", category=RuntimeWarning), contextlib.suppress(TernkitError):
        target.check(data, folder)
        return True
    return False


def compare_arrays_untraced(atheris):
    """atheris 3.0 never frees the result of a comparison that it traces, which for numpy is a whole array."""
    traced = atheris._trace_cmp
    operators = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]  # as CPython counts

    def compare(left, right, kind, *place):
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return operators[kind](left, right)
        return traced(left, right, kind, *place)

    atheris._trace_cmp = compare


def main(name, *flags):
    import atheris

    home = Path(__file__).parents[2] / "build" / "fuzz" / name
    corpus = home / "corpus"
    folder = home / "scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    corpus.mkdir(exist_ok=True)
    compare_arrays_untraced(atheris)
    logging.disable(logging.WARNING)
    sys.meta_path.insert(0, PlainFinder)
    with atheris.instrument_imports(include=PACKAGES):
        target = load(name)
        seeds = target.seeds(folder)
        for number, seed in enumerate(seeds):
            assert attempt(target, seed, folder), f"seed {number} is refused"  # this also imports what is lazy
            (corpus / str(number)).write_bytes(seed)

        def mutate(data, limit, seed):
            rng = random.Random(seed)
            if hasattr(target, "mutate") and rng.random() < 0.5:
                return target.mutate(data, rng)[:limit]
            return atheris.Mutate(data, limit)

        repeating = any(Path(flag).is_file() for flag in flags)
        own = [f"-max_len={2 * max(map(len, seeds))}", f"-artifact_prefix={home}/"]
        arguments = [name, *CAPS, *own, *flags, *([] if repeating else [str(corpus)])]
        atheris.Setup(arguments, lambda data: attempt(target, data, folder), custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    main(*sys.argv[1:])
