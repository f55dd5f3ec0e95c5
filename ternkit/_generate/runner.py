"""The engine on its caller's thread, with a cache that is kept from one call to the next."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence

from ternkit._base import notes, require
from ternkit._generate.engine import Engine, Event, Order
from ternkit._generate.jobs import Piece, Writing
from ternkit._generate.slots import Slots, bytes_of_a_slot
from ternkit._runtime.runtime import Runtime

DEFAULT_CACHE_MB = 1000
_MOST_SLOTS = 8
_SMALLEST_CAPACITY = 256  # tokens
_AMPLE_CAPACITY = 8192  # a cache grows past this only when a sequence needs it


class Runner:
    """Runs jobs for any number of threads, in a cache of `cache_mb`, or of one sequence if that is more.

    A call borrows the kept cache until it ends, and a call that finds none makes its own. So no lock is needed, which
    a fork or Ctrl-C could leave held.
    """

    def __init__(self, runtime: Runtime, draft: Runtime | None, cache_mb: int, keeps: bool) -> None:
        self.draft = draft
        self._runtime = runtime
        self._budget = int(cache_mb) * 10**6  # bytes
        self._kept = deque[Slots](maxlen=int(keeps))

    def run(self, jobs: Sequence[Writing], ample: int = 0) -> Generator[tuple[int, Piece], None, None]:
        """Yields each piece with its job's number. A new cache has room for `ample` tokens, if the jobs need fewer."""
        needed = max(len(job.ids) + max(0, job.room - 1) for job in jobs)  # the last token is never fed
        slots = self._borrow(len(jobs), max(ample, needed))
        events = deque[Event]()
        try:
            slots.give_back_all()
            slots.reused = bool(self._kept.maxlen) or len(jobs) > 1
            engine = Engine(slots)
            engine.submit(Order(jobs, events.append))
            while engine.busy:
                engine.step()
                while events:
                    event = events.popleft()
                    if isinstance(event, Exception):
                        raise event
                    yield event
        finally:  # a cache stays sound wherever a step is interrupted
            self._kept.append(slots)

    def text(self, job: Writing) -> Iterator[str]:
        """The text of one job. It is an error if its grammar is left unfinished."""
        for _, piece in self.run([job]) if job.room else ():
            if piece.text:
                yield piece.text
        report_length(job)

    def _borrow(self, jobs: int, tokens: int) -> Slots:
        capacity, count = self._shape(jobs, tokens)
        try:
            kept = self._kept.pop()
        except IndexError:
            return Slots(self._runtime, capacity, count, self.draft)
        if kept.cache.shape.capacity >= tokens and kept.count >= min(jobs, count):
            return kept
        del kept  # before the new one takes memory
        return Slots(self._runtime, capacity, count, self.draft)

    def _shape(self, jobs: int, tokens: int) -> tuple[int, int]:
        """The capacity and slots of a new cache. Growing one loses what it holds, so it gets what room it can."""
        context = self._runtime.language_model.context

        def fitting(capacity: int) -> int:
            return min(_MOST_SLOTS, self._budget // max(1, bytes_of_a_slot(self._runtime, self.draft, capacity)))

        capacity = min(max(_SMALLEST_CAPACITY, 1 << (tokens - 1).bit_length()), context)
        wanted = min(max(2, jobs), _MOST_SLOTS)
        while capacity < min(context, _AMPLE_CAPACITY) and fitting(2 * capacity) >= wanted:
            capacity = min(2 * capacity, context)
        return capacity, max(1, fitting(capacity))


def report_length(job: Writing) -> None:
    """Says so if the context has cut a text short, and refuses JSON that is unfinished."""
    sequence = job.sequence
    if sequence.finish == "length":
        full = sequence.generated < sequence.ending.max_tokens
        cause = f"the context of {sequence.context} tokens is full" if full else "allow more tokens"
        require(not sequence.sampler.grammar, f"the JSON is unfinished after {sequence.generated} tokens: {cause}")
        if full:
            notes.info(f"Stopped: {cause}.")
