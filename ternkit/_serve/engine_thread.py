"""The engine on a thread of its own, which runs the model for all requests."""

import threading
from collections.abc import Callable

from ternkit._base import TernkitError
from ternkit._generate.engine import Engine, Figure, Order
from ternkit._generate.slots import Slots

STEP_SECONDS = 0.03  # about the longest that a new request waits for a step of prompts


class ShutdownError(TernkitError):
    """The server is stopping."""


class EngineThread:
    def __init__(self, slots: Slots, count: Callable[[Figure, int], None]) -> None:
        """`count` is told of the work as it is done, on the engine's thread."""
        self._engine = Engine(slots, count, STEP_SECONDS)
        self.running_jobs = self._engine.running_jobs
        self.waiting_jobs = self._engine.waiting_jobs
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ternkit-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive()

    def submit(self, order: Order) -> None:
        with self._changed:
            if self._closed:
                raise ShutdownError("the server is shutting down")
            self._engine.submit(order)
            self._changed.notify()

    def close(self) -> None:
        """Waits for the step in progress, and fails every unfinished order."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        self._engine.fail_all(ShutdownError("the server is shutting down"))

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._engine.busy)
                if self._closed:
                    return
            self._engine.step()
