"""One model in several threads and processes, interrupted, and short of memory or threads.

Whatever could hang or crash runs in a process of its own, which a watchdog ends.
"""

import sys
import textwrap

import pytest

import ternkit
from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's limits")

START = """
import faulthandler, gc, os, resource, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import ternkit
from ternkit._plugins.backends import open_backend
from ternkit._conformance.models import random_source
from ternkit._model import Model
from ternkit._runtime.runtime import Runtime

faulthandler.enable()
signal.alarm(200)
os.register_at_fork(after_in_child=lambda: signal.alarm(100))

def small(name="bitnet", threads=3):
    return Model(Runtime(random_source(name), open_backend("cpu", threads)))

def use(model, tokens=9):
    ids = list(range(tokens))
    return model.logits(ids).tobytes() + model.embed([ids, ids[:1]]).tobytes()

def in_child(work):
    '''Its exit status. It leaves as a program does, by way of Python's finalisation.'''
    if not (child := os.fork()):
        sys.exit(0 if work() else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


def script(code, *arguments, **environment):
    environment |= {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    return python(START + textwrap.dedent(code), *arguments, env=environment).split()


def test_threads_share_models_from_their_first_use_and_drop_others():
    code = """
    def load():
        return ternkit.load("default", threads=2), small("cnn"), small("llama-i4")

    def work(models, seed):
        text, images, other = models
        jobs = [
            lambda: "".join(text.generate("And", 4, 1.0, seed=seed)),
            lambda: images.predict(np.full((1 + 3 * seed, 144), seed)).tobytes(),
            lambda: use(other, 1 + 3 * seed),
            lambda: use(small(), 1 + seed),  # which dies here
            lambda: next(text.generate("It", 9, 0)),  # as does this one's cache
            lambda: gc.collect(1) * 0,
        ]
        return jobs[seed % len(jobs)]()

    alone, shared = load(), load()
    expected = [work(alone, seed) for seed in range(24)]
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(12) as pool:
        print(list(pool.map(work, [shared] * 24, range(24))) == expected)
    del alone, shared
    gc.collect()
    print(len(os.listdir("/proc/self/task")) < 3)  # a thread that was joined may be listed a moment longer
    """
    assert script(code) == ["True", "True"]


def test_a_model_runs_while_it_trains(tmp_path):
    """Each step sees the weights between two updates, and training does not notice."""
    code = """
    def trained(watched):
        model, seen, done = ternkit.load("default", threads=2, intent="trainable"), set(), threading.Event()
        def watch():
            while watched and not done.wait(0.001):
                seen.add(model.logits([1, 2]).tobytes())
        watcher = threading.Thread(target=watch)
        watcher.start()
        ternkit.train(sys.argv[1], 2, resume=model, batch=1, context=8)
        done.set()
        watcher.join()
        return model.logits([1, 2]).tobytes(), len(seen)

    (expected, _), (actual, states) = trained(False), trained(True)
    print(actual == expected, 1 <= states <= 3)
    """
    (tmp_path / "text.txt").write_text("It was a fine morning, and the sun shone. " * 20)
    assert script(code, tmp_path / "text.txt") == ["True", "True"]


def test_a_fork_in_the_middle_of_a_step_or_of_a_first_use():
    code = """
    from ternkit_cpu import _executable

    def from_threads():
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(6) as pool:
            return all(result == expected for result in pool.map(use, [model] * 6))

    expected = use(small())
    for owner, name in [(_executable.CpuExecutable, "_room_for"), (_executable, "lower")]:
        model, parent, real = small(), os.getpid(), getattr(owner, name)
        inside, go = threading.Event(), threading.Event()
        def paused(*arguments):
            if os.getpid() == parent:
                inside.set(), go.wait()
            return real(*arguments)
        setattr(owner, name, paused)
        results = []
        user = threading.Thread(target=lambda: results.append(use(model)))
        user.start(), inside.wait()
        print(in_child(from_threads), flush=True)
        go.set(), user.join()
        print(results == [expected], flush=True)
        setattr(owner, name, real)
    """
    assert script(code) == ["0", "True"] * 2


def test_multiprocessing_forks_from_a_busy_parent():
    code = """
    import multiprocessing

    model, done, results = small(), threading.Event(), set()
    def job(tokens):
        return use(model, tokens)
    def busy():
        while not done.is_set():
            results.add(job(70))

    expected = [job(tokens) for tokens in (70, 1, 33, 80)]
    user = threading.Thread(target=busy)
    user.start()
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        print(pool.map(job, (70, 1, 33, 80), 1) == expected)
    done.set(), user.join()
    print(results == {expected[0]})
    """
    assert script(code) == ["True", "True"]


def test_the_library_outlives_its_workers_at_exit():
    """C's exit handlers run after Python has gone. This one calls into the library, as a spinning worker would."""
    code = """
    import ctypes
    from ternkit_cpu._native import ffi, lib

    use(small())
    ctypes.CDLL(None).on_exit(ctypes.c_void_p(int(ffi.cast("uintptr_t", lib.tk_tier_name))), None)
    print("done")
    """
    assert script(code) == ["done"]


def test_ctrl_c_at_any_moment_leaves_the_model_usable():
    """Python looks for signals as a function starts, and as a C function returns."""
    code = """
    from itertools import count

    def interrupt(frame, event, argument):
        global left
        if event in ("call", "c_return") and (left := left - 1) == 0:
            raise KeyboardInterrupt

    runtime, ids = small(threads=1)._runtime, np.arange(9, dtype=np.int32)
    def step(runtime, cache, tokens):
        return next(runtime.extend(cache, ids[len(cache.ids()) : tokens], 1)).tobytes()

    expected = step(runtime, runtime.new_cache(9), 9)
    for moment in count(1):
        runtime = Runtime(runtime.source, runtime.backend)
        cache, left = runtime.new_cache(9), moment
        first = step(runtime, cache, 2)
        try:
            sys.setprofile(interrupt)
            step(runtime, cache, 5)  # whose buffers must grow
            sys.setprofile(None)
            break
        except KeyboardInterrupt as error:
            kept = error  # as Python's prompt keeps the last one, and with it its frames
        assert step(runtime, runtime.new_cache(2), 2) == first and step(runtime, cache, 9) == expected
    print(moment > 50)
    """
    assert script(code) == ["True"]


def test_without_memory_a_step_fails_in_one_line_and_later_works():
    code = """
    import psutil
    from ternkit._program import ops
    from ternkit._program.backend import CacheShape
    from ternkit._tensors.precision import Precision
    from ternkit._program.builder import Builder
    from ternkit._program.program import Step

    b, backend = Builder({}), open_backend("cpu", 2)
    x = b.scaled(b.input(16), 2)
    executable = backend.compile(b.finish(b.emit(ops.Attention, 16, x, x, x, 0, 16)))
    step = Step.of_rows(np.ones((24, 16)))
    step.positions[:] = np.arange(200_000, 200_024)  # 19 MB of scores for each thread
    def run():
        return executable.run(Step(step.ids, step.ids, step.positions, step.ids[:0], step.inputs), cache)

    cache, faults = backend.allocate_cache(CacheShape(1, 1, 16, 1, 200_024, Precision.F16)), []
    room = psutil.Process().memory_info().vms + 4_000_000
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
    for attempt in (run, run, lambda: backend.allocate_cache(CacheShape(1, 1, 16, 1, 1 << 20, Precision.F16)),
                    lambda: open_backend("cpu", 64)):
        try:
            attempt()
        except ternkit.TernkitError as error:
            faults.append(str(error).replace(" ", "_"))
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    print(*faults, np.isfinite(run()).all())
    """
    assert [line.replace("_", " ") for line in script(code)] == [
        *["out of memory while running the model"] * 2,
        "out of memory: cannot allocate 34 MB for the KV cache; ask for fewer tokens",
        "backend cpu is unavailable: cannot start 64 threads; ask for fewer",
        "True",
    ]


def test_a_child_that_may_start_no_thread_says_so_each_time():
    code = """
    def limited():
        if os.geteuid() == 0:  # whom the limit does not bind
            os.setuid(65534)
        before, faults = resource.getrlimit(resource.RLIMIT_NPROC), []
        resource.setrlimit(resource.RLIMIT_NPROC, (1, before[1]))
        for _ in range(2):
            try:
                use(model)
            except ternkit.TernkitError as error:
                faults.append(str(error))
        resource.setrlimit(resource.RLIMIT_NPROC, before)
        return faults == ["cannot start 3 threads; ask for fewer"] * 2 and use(model) == expected

    model = small()
    expected = use(model)
    print(in_child(limited))
    """
    assert script(code) == ["0"]


@pytest.mark.parametrize("threads", [0, 1025, 2.5, "2"])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(ternkit.TernkitError, match="threads must be a whole number between 1 and 1024"):
        ternkit.load("default", threads=threads)
