"""Continuous batching: one thread runs the model, and each step carries tokens of every running sequence."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ternkit._base import TernkitError, shared_length
from ternkit._generate.jobs import Job, Output, Piece
from ternkit._generate.slots import Slots
from ternkit._program import Step
from ternkit._runtime.cache import KVCache
from ternkit._runtime.runtime import Runtime

_BESIDE_REPLIES = 64  # the most tokens of prompts in a step that also decodes, which they slow
_WORTH_WAITING = 16  # a prompt that shares this many more tokens with one in prefill waits to reuse them

Figure = Literal["prompt_tokens", "cached_tokens", "generated_tokens", "step_sequences"]
Event = tuple[int, Piece] | Exception  # a job's number and its piece, or what ended the whole order


class ShutdownError(TernkitError):
    """The server is stopping."""


class Order:
    """The jobs of one request. `tell` is called on the engine's thread; any thread may set `cancelled`."""

    def __init__(self, jobs: Sequence[Job], tell: Callable[[Event], object]) -> None:
        self.waiting = deque(enumerate(jobs))
        self.tell = tell
        self.cancelled = False

    def fail(self, error: Exception) -> None:
        if not self.cancelled:
            self.cancelled = True
            self.tell(error)


@dataclass(eq=False)
class _Running:
    order: Order
    number: int
    job: Job
    slot: int
    done: bool = False


class Engine:
    """Runs the jobs of all orders on a thread of its own, one sequence in each slot of `cache`."""

    def __init__(self, runtime: Runtime, cache: KVCache, count: Callable[[Figure, int], None]) -> None:
        """`count` is told of the work as it is done, on the engine's thread."""
        self._runtime = runtime
        self._cache = cache
        self._count = count
        self._slots = Slots(cache)
        self._orders: deque[Order] = deque()  # those with waiting jobs; they take turns at a free slot
        self._running: list[_Running] = []
        self._changed = threading.Condition()  # it guards `_orders`
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ternkit-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive()

    def running_jobs(self) -> int:
        return len(self._running)

    def waiting_jobs(self) -> int:
        return sum(len(order.waiting) for order in self._orders.copy())

    def submit(self, order: Order) -> None:
        with self._changed:
            if self._closed:
                raise ShutdownError("the server is shutting down")
            self._orders.append(order)
            self._changed.notify()

    def close(self) -> None:
        """Waits for the step in progress, and fails every unfinished order."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        for order in [*self._orders, *(entry.order for entry in self._running)]:
            order.fail(ShutdownError("the server is shutting down"))

    def _run(self) -> None:
        while True:
            with self._changed:
                self._drop_ended()
                if self._closed:
                    return
                if not self._orders and not self._running:
                    self._changed.wait()
                    continue
            while self._slots.free and self._admit():
                pass
            for output, shares in self._plan().items():
                try:
                    self._step(output, shares)
                except Exception as error:  # the requests in this step end, and the server goes on
                    for entry in shares:
                        entry.order.fail(error)

    def _drop_ended(self) -> None:
        for entry in [entry for entry in self._running if entry.done or entry.order.cancelled]:
            self._running.remove(entry)
            self._slots.give_back(entry.slot)
        self._orders = deque(order for order in self._orders if not order.cancelled)

    def _admit(self) -> bool:
        """Starts the next job, unless there is none or its prefix is about to be in the cache."""
        with self._changed:
            if not self._orders:
                return False
            order = self._orders[0]
            number, job = order.waiting[0]
            prefix = job.prompt[: job.wanted]
            if self._is_coming(prefix):
                return False
            order.waiting.popleft()
            self._orders.popleft()
            if order.waiting:
                self._orders.append(order)
        try:
            slot = self._slots.take(prefix)
        except Exception as error:  # a device can fail to copy
            order.fail(error)
            return False
        job.cached = self._held(slot)
        self._count("prompt_tokens", len(job.prompt))
        self._count("cached_tokens", job.cached)
        self._running.append(_Running(order, number, job, slot))
        return True

    def _is_coming(self, prefix: np.ndarray) -> bool:
        """Whether a running job is about to cache much more of `prefix` than any slot holds now."""
        enough = self._slots.longest_match(prefix)[1] + _WORTH_WAITING
        for entry in self._running:
            shared = shared_length(entry.job.prompt, prefix)
            if shared >= max(enough, self._held(entry.slot) + 1):
                self._cache.mark(shared, entry.slot)
                return True
        return False

    def _held(self, slot: int) -> int:
        """How many tokens a slot has cached."""
        return len(self._cache.ids(slot))

    def _plan(self) -> dict[Output, dict[_Running, int]]:
        """For each program, how many tokens each sequence feeds it next. Replies go first, then prompts in order."""
        todo = {entry: len(entry.job.ids) - self._held(entry.slot) for entry in self._running}
        replying = [entry for entry in self._running if len(entry.job.ids) > len(entry.job.prompt)]
        room = min(self._runtime.backend.chunk, len(replying) + _BESIDE_REPLIES if replying else sum(todo.values()))
        plan: dict[Output, dict[_Running, int]] = {}
        for entry in sorted(todo, key=lambda entry: entry not in replying):
            if count := min(todo[entry], room, self._cache.until_mark(entry.slot)):
                output = entry.job.output
                if output == "sampling" and not self._runtime.shortlists:
                    output = "exact"  # the same program, so they can share a step
                plan.setdefault(output, {})[entry] = count
                room -= count
        return plan

    def _step(self, output: Output, shares: dict[_Running, int]) -> None:
        """Runs one step with so many tokens of each sequence, and hands each job its rows."""
        held = {entry: self._held(entry.slot) for entry in shares}
        tokens = [(entry, held[entry] + offset) for entry, count in shares.items() for offset in range(count)]
        rows = [index for index, (entry, position) in enumerate(tokens) if position >= entry.job.wanted]
        columns = np.array([(entry.job.ids[position], entry.slot, position) for entry, position in tokens], np.int32)
        ids, slots, positions = np.ascontiguousarray(columns.T)
        step = Step(ids, slots, positions, np.array(rows, np.int32))
        if output == "states":
            results = self._runtime.states(step, self._cache)
        else:
            results = self._runtime.step(step, self._cache, exact=output == "exact")
        self._count("step_sequences", len(shares))
        # Pieces go out together: sending one wakes the thread that would then hold the GIL against the next sampler.
        pieces = [(tokens[index][0], self._take(*tokens[index], row)) for index, row in zip(rows, results, strict=True)]
        for entry, piece in pieces:
            if piece and not entry.order.cancelled:
                entry.done = piece.finish is not None
                entry.order.tell((entry.number, piece))

    def _take(self, entry: _Running, position: int, row: np.ndarray) -> Piece | None:
        before = len(entry.job.ids)
        try:
            piece = entry.job.take(position, row)
        except Exception as error:  # of its grammar, its numbers or its text, which concern no other request
            entry.order.fail(error)
            return None
        self._count("generated_tokens", len(entry.job.ids) - before)
        return piece
