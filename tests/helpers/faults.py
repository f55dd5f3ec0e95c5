"""Disturbs every command that writes a model, checks what it leaves, and prints the outcomes' counts as JSON.

python tests/helpers/faults.py FOLDER kill N   SIGKILL at N random moments of each command
python tests/helpers/faults.py FOLDER step N   SIGKILL before each of its last N operations on files
python tests/helpers/faults.py FOLDER fill N   N limits on a file's size, which it meets as it would a full disk

Each run is a fork of this process, so that no time goes to starting Python and kills fall within the work.
"""

import contextlib
import io
import json
import lzma
import math
import os
import random
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from fuzz_targets.model_file import LLAMA, TEXT, WORDS, written
from ternkit import cli
from ternkit._tensors.precision import Precision

SPEC = LLAMA | {"width": 64, "ffn_width": 1024, "head_dim": 32, "int8_inputs": True}
TRAIN = "train --resume in.nnmodel --data data.txt --batch 1 --threads 1 --backend cpu --schedule fixed"
COMMANDS = {
    "m.nnmodel": "convert in.nnmodel out/m.nnmodel",
    "m.safetensors": "convert in.nnmodel out/m.safetensors",
    "m.gguf": "convert floats.nnmodel out/m.gguf",
    "m.onnx": "convert in.nnmodel out/m.onnx",
    "hf": "convert in.nnmodel out/hf --to hf",
    "hf-packed": "convert bitnet.nnmodel out/hf-packed --to hf-packed",
    "packed.nnmodel": "pack in.nnckpt out/packed.nnmodel",
    "run.nnckpt": f"{TRAIN} --steps 2 --save out/run.nnckpt --save-interval 1",
}
OPERATIONS = ("os.mkdir", "os.link", "os.chmod", "os.rename", "os.remove", "os.rmdir")  # Python's audit events
BITNET = Path(__file__).resolve().parents[1] / "golden" / "v1-llama-dividing.nnmodel.xz"  # a scale per tensor
OUT = Path("out")


def run(command):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        return cli._run(command.split()), errors.getvalue()


def content(path):
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def reset(path):
    """Puts the old result there: a file, or an empty folder."""
    if path.suffix:
        path.write_bytes(b"old")
    else:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()


def forked(work):
    """The process id. The child exits with what `work` returns."""
    if pid := os.fork():
        return pid
    try:
        os._exit(work())
    finally:
        sys.excepthook(*sys.exc_info())
        os._exit(99)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def is_writing(pid):
    """Whether it has a stage in OUT, or holds a file there, with or without a name."""
    held = (link.readlink() for link in Path(f"/proc/{pid}/fd").iterdir())
    return any(OUT.absolute() in file.parents for file in held) or any(OUT.glob(f".ternkit-*-{pid}-*"))


# Each fault yields None for the old result to be put back, and an outcome for what is left to be checked.


def kill(command, times, size):
    def start():
        return forked(lambda: run(command)[0])

    longest = math.inf
    rng = random.Random(0)
    for _ in range(3):
        yield None
        began = time.monotonic()
        assert wait(start()) == 0
        longest = min(longest, time.monotonic() - began)
    while times:
        yield None
        pid = start()
        time.sleep(rng.uniform(0, longest))
        os.kill(pid, signal.SIGSTOP)  # to see what it is doing
        if os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):  # or it has finished, which does not count
            writing = is_writing(pid)
            times = times - 1
            os.kill(pid, signal.SIGKILL)
            assert wait(pid) == -signal.SIGKILL
            yield "killed while writing" if writing else "killed"


def step(command, times, size):
    def work(last):
        """Without a `last`, it counts."""
        events = []

        def hear(event, arguments):
            if event in OPERATIONS:
                events.append(event)
                if len(events) == last:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hear)
        run(command)
        return len(events)

    yield None
    for last in range(wait(forked(lambda: work(None))), 0, -1)[:times]:
        yield None
        assert wait(forked(lambda: work(last))) == -signal.SIGKILL  # noqa: B023
        yield "killed"


def fill(command, times, size):
    def work(limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        status, errors = run(command)
        last = errors.splitlines()[-1]
        assert last.startswith("Error: ") and last.endswith("File too large"), errors
        return status

    for number in range(times):
        yield None
        before = set(OUT.iterdir())
        assert wait(forked(lambda: work((size - 1) * (times - number) // times))) == 1  # noqa: B023
        assert set(OUT.iterdir()) == before
        yield "refused"


def main(folder, fault, times):
    os.chdir(folder)
    OUT.mkdir()
    written(Path("in.nnmodel"), SPEC, text=TEXT)
    written(Path("floats.nnmodel"), SPEC | {"int8_inputs": False}, Precision.F32)
    Path("bitnet.nnmodel").write_bytes(lzma.decompress(BITNET.read_bytes()))
    Path("data.txt").write_text(WORDS)
    run(f"{TRAIN} --steps 1 --save in.nnckpt")
    counts = {}
    for name, command in COMMANDS.items():
        path = OUT / name
        counts[name] = Counter()
        assert (done := run(command))[0] == 0, done
        whole = [content(path), content(Path("in.nnckpt"))]  # the second is what training saves on the way
        size = max(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        for outcome in {"kill": kill, "step": step, "fill": fill}[fault](command, int(times), size):
            if not outcome:
                reset(path)
                continue
            old = content(path) in (b"old", {})
            assert old or content(path) in whole, f"{name} is neither old nor whole"
            counts[name][f"{outcome}, {'old' if old else 'new'}"] += 1
        assert counts[name]
        reset(path)
        assert run(command)[0] == 0 and not any(OUT.glob(".ternkit-*")), "the next run clears up after killed ones"
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
