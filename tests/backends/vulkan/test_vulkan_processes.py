"""One Vulkan model in several threads, and after a fork."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ternkit
from support import python

pytestmark = pytest.mark.usefixtures("vulkan")

FORK = """
import gc, logging, os, signal, sys, threading
from dataclasses import replace
import ternkit
from ternkit._plugins.backends import open_backend
from ternkit_vulkan import _gpus

found = [replace(_gpus.gpus()[0], name=name, kind="discrete") for name in ("Used", "Unused")]
_gpus.gpus = lambda: found
sys.modules["ternkit_vulkan"]._GPU_FILES = ["null"]
logging.basicConfig(stream=sys.stdout, format="%(message)s", force=True)
model = ternkit.load(sys.argv[1])
before = model.logits([1, 2])
busy = threading.Thread(target=model._runtime.backend._device._lock.acquire)  # as if it were in a step
busy.start(), busy.join()
if not (child := os.fork()):
    signal.alarm(60)
    for attempt in (lambda: model.logits([1, 2]), lambda: open_backend("vulkan", device="unused")):
        try:
            attempt()
        except ternkit.TernkitError as error:
            print(error)
    model = ternkit.load(sys.argv[1])  # and the parent's is collected
    gc.collect()
    print(model._runtime.backend.describe()["name"][:3], model.logits([1, 2]).shape == before.shape)
    sys.exit(7)
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
model._runtime.backend._device._lock = threading.RLock()
print(status, (model.logits([1, 2]) == before).all())
"""


def test_threads_share_a_model(bitnet_file):
    """They also share the staging memory, the scratch memory and the queue, and destroy each other's garbage."""
    model = ternkit.load(bitnet_file, "vulkan")

    def work(number):
        own = ternkit.load(bitnet_file, "vulkan") if number == 3 else model
        logits = own.logits(np.arange(1 + number % 4) + number)
        gc.collect(0)
        return logits.tobytes(), "".join(own.generate("In " * (1 + number % 2), max_tokens=3, seed=number))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == list(map(work, range(12)))


def test_a_child_of_fork_is_told_and_auto_takes_the_cpu(bitnet_file):
    reason = "Vulkan does not survive a fork; start the process with 'spawn'"
    unvalidated = {"TERNKIT_VULKAN_VALIDATE": ""}  # the layer aborts when a child exits without its threads
    assert python(FORK, bitnet_file, env=unvalidated).splitlines() == [
        reason,
        f"backend vulkan is unavailable: {reason}",
        f"Not using Used: {reason}",
        f"Not using Unused: {reason}",
        "cpu True",
        "7 True",
    ]
