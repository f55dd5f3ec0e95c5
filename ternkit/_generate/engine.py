"""Continuous batching: each step carries tokens of every running sequence. All generation goes through here.

The engine has no thread. `Runner` steps it on its caller's, and the server on one of its own.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ternkit._base import shared_length
from ternkit._generate.guesses import Guesser
from ternkit._generate.jobs import Job, Output, Piece
from ternkit._generate.slots import Slots
from ternkit._program import Step

_WORTH_WAITING = 16  # a prompt that shares this many more tokens with one in prefill waits to reuse them
_PACE_UNIT = 16  # tokens of prompts; kernels lose much of their speed on fewer
_MOST_PASSED_OVER = 4  # steps in which shorter prompts go first, before a long one has its turn

Figure = Literal["prompt_tokens", "cached_tokens", "generated_tokens", "step_sequences"]
Event = tuple[int, Piece] | Exception  # a job's number and its piece, or what ended the whole order


class Order:
    """The jobs of one request. `tell` is called on the thread that steps; any thread may set `cancelled`."""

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
    wanted: int  # the position whose row it needs next
    guesser: Guesser | None
    guesses: list[int] = field(default_factory=list)  # in the next step
    passed_over: int = 0  # steps since any of its prompt was read
    done: bool = False


_Shares = dict[_Running, int]  # how many of each sequence's own tokens are in a step


class Engine:
    """Runs the jobs of all orders, one sequence in each of `slots`. One thread steps it, and any may `submit`.

    `count` is told of the work as it is done. With `step_seconds`, prompts are read in steps of about that long, so
    that a new request waits little. Without, they are read in the steps that are fastest in all.
    """

    def __init__(
        self, slots: Slots, count: Callable[[Figure, int], None] | None = None, step_seconds: float | None = None
    ) -> None:
        self._slots = slots
        self._runtime = slots.runtime
        self._cache = slots.cache
        self._count = count or (lambda figure, amount: None)
        self._step_seconds = step_seconds
        self._pace = _PACE_UNIT if step_seconds else slots.runtime.backend.chunk  # tokens of prompts in a step
        self._orders: list[Order] = []  # those with waiting jobs; they take turns at a free slot
        self._running: list[_Running] = []

    @property
    def busy(self) -> bool:
        return bool(self._running or self._orders)

    def running_jobs(self) -> int:
        return len(self._running)

    def waiting_jobs(self) -> int:
        return sum(len(order.waiting) for order in self._orders.copy())

    def submit(self, order: Order) -> None:
        self._orders.append(order)

    def fail_all(self, error: Exception) -> None:
        for order in [*self._orders, *(entry.order for entry in self._running)]:
            order.fail(error)

    def step(self) -> None:
        """Starts the jobs that can start, and runs one step of each program that is needed."""
        for entry in self._running.copy():
            if entry.done or entry.order.cancelled:
                self._running.remove(entry)
                self._slots.give_back(entry.slot)
        while self._orders and any(self._admit(order) for order in self._orders.copy()):
            pass
        for output, shares in self._plan().items():
            try:
                self._run(output, shares)
            except Exception as error:  # the requests in this step end, and the others go on
                for entry in shares:
                    entry.order.fail(error)

    def _admit(self, order: Order) -> bool:
        """Starts an order's next job, unless no slot is free for it or its prefix is about to be in the cache."""
        if order.cancelled:
            self._orders.remove(order)
            return False
        number, job = order.waiting[0]
        prefix = job.prompt[: job.wanted]
        writes = job.output != "states"
        if not self._slots.free(writes) or self._is_coming(prefix):
            return False
        order.waiting.popleft()
        self._orders.remove(order)
        if order.waiting:
            self._orders.append(order)
        try:
            slot = self._slots.take(prefix, writes)
        except Exception as error:  # a device can fail to copy
            order.fail(error)
            return False
        job.cached = self._held(slot)
        self._count("prompt_tokens", len(job.prompt))
        self._count("cached_tokens", job.cached)
        draft = self._slots.drafts[slot] if writes else None
        guesser = Guesser(job.speculate, draft) if job.speculate or draft else None
        self._running.append(_Running(order, number, job, slot, job.wanted, guesser))
        return True

    def _is_coming(self, prefix: np.ndarray) -> bool:
        """Whether a running job is about to cache much more of `prefix` than any slot holds now."""
        for entry in self._running:
            shared = shared_length(entry.job.prompt, prefix)
            if shared > self._held(entry.slot) and shared >= self._slots.longest_match(prefix)[1] + _WORTH_WAITING:
                self._cache.mark(shared, entry.slot)
                return True
        return False

    def _held(self, slot: int) -> int:
        """How many tokens a slot has cached."""
        return len(self._cache.ids(slot))

    def _plan(self) -> dict[Output, _Shares]:
        """For each program, what its next step takes. Replies go first, then their guesses, and then prompts."""
        room = self._runtime.backend.chunk
        shares: _Shares = {}
        unread: _Shares = {}
        for entry in self._running:
            todo = len(entry.job.ids) - self._held(entry.slot)
            if entry.wanted < len(entry.job.prompt):
                unread[entry] = todo
            elif count := min(todo, room):
                shares[entry] = count
                room -= count
        for entry, count in shares.items():
            if entry.guesser:
                entry.guesses = self._guesses(entry, entry.guesser, count, room, len(shares))
                room -= len(entry.guesses)
        if unread:
            shares |= self._prompt_shares(unread, min(room, self._pace))
        plan: dict[Output, _Shares] = {}
        for entry, count in shares.items():
            # Without a shortlist, both kinds of logits come from one program, and can share a step.
            same = entry.job.output == "sampling" and not self._runtime.shortlists
            plan.setdefault("exact" if same else entry.job.output, {})[entry] = count
        return plan

    def _guesses(self, entry: _Running, guesser: Guesser, count: int, room: int, sequences: int) -> list[int]:
        # A recurrent state returns to where the last guesses began, and catches up before it guesses again.
        if count > 1:
            return []
        try:
            guesses = guesser.guess(entry.job.ids, min(room, entry.job.room - 1), sequences)
            if guesses:
                self._cache.before_guesses(entry.slot)
        except Exception as error:  # of the draft model's step
            entry.order.fail(error)
            return []
        return guesses

    def _prompt_shares(self, unread: _Shares, room: int) -> _Shares:
        """Divides `room` among prompts, the shortest first."""
        shares: _Shares = {}
        for entry in sorted(unread, key=lambda entry: (entry.passed_over < _MOST_PASSED_OVER, unread[entry])):
            count = min(unread[entry], room, self._cache.until_mark(entry.slot))
            if self._step_seconds and shares and unread[entry] > self._pace:
                count = 0  # a part of a long prompt would only delay the first tokens of those before it
            entry.passed_over = 0 if count else entry.passed_over + 1
            if count:
                shares[entry] = count
                room -= count
        return shares

    def _run(self, output: Output, shares: _Shares) -> None:
        """Runs one step, and hands each job its rows."""
        ids: list[int] = []
        slots: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        spans = []  # of each sequence's rows in the results
        for entry, count in shares.items():
            held = self._held(entry.slot)
            fed = entry.job.ids[held : held + count].tolist() + entry.guesses
            first = len(rows)
            rows += range(len(ids) + entry.wanted - held, len(ids) + len(fed))
            spans.append((entry, first, len(rows)))
            ids += fed
            slots += [entry.slot] * len(fed)
            positions += range(held, held + len(fed))
        step = Step(*(np.array(column, np.int32) for column in (ids, slots, positions, rows)))  # type: ignore[arg-type]
        start = time.perf_counter()
        if output == "states":
            results = self._runtime.states(step, self._cache)
        else:
            results = self._runtime.step(step, self._cache, exact=output == "exact")
        if self._step_seconds and len(ids) >= self._pace:
            fitting = len(ids) * self._step_seconds / (time.perf_counter() - start)
            self._pace = min(max(1, int(fitting / _PACE_UNIT)) * _PACE_UNIT, self._runtime.backend.chunk)
        self._count("step_sequences", len(shares))
        # Pieces go out together: sending one wakes the thread that would then hold the GIL against the next sampler.
        taken = [(entry, self._take(entry, results[first:end])) for entry, first, end in spans]
        for entry, pieces in taken:
            for piece in pieces:
                if not entry.order.cancelled:
                    entry.order.tell((entry.number, piece))

    def _take(self, entry: _Running, rows: np.ndarray) -> list[Piece]:
        """Gives a job its rows, up to its end or to the first wrong guess, and returns what it says."""
        job = entry.job
        before = len(job.ids)
        pieces = []
        hits = 0
        try:
            for row in rows:
                if piece := job.take(entry.wanted, row):
                    pieces.append(piece)
                    entry.done = piece.finish is not None
                entry.wanted += 1
                if entry.done or (hits < len(entry.guesses) and job.ids[-1] != entry.guesses[hits]):
                    break
                hits += hits < len(entry.guesses)
            if entry.guesser and entry.guesses:
                entry.guesser.learn(hits)
                self._cache.truncate(len(job.ids) - 1, entry.slot)  # without the wrong guesses
        except Exception as error:  # of its grammar, its numbers or its text, which concern no other request
            entry.order.fail(error)
        self._count("generated_tokens", len(job.ids) - before)
        return pieces
