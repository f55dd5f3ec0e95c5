"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ternkit._generate.engine import Figure

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "ternkit", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), "ternkit", registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, (), "ternkit", registry=registry, buckets=buckets)

        self.requests = counter("requests", "Requests for the model, by how they ended.", "route", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were found in the cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.running = gauge("running_sequences", "Sequences that have a slot.")
        self.waiting = gauge("waiting_sequences", "Sequences that wait for one.")
        self.step_sequences = histogram("step_sequences", "Sequences that shared a step.", (1, 2, 4, 8, 16, 32, 64))
        self.first_piece = histogram("first_piece_seconds", "From a request to its first output.", _SECONDS)
        self.duration = histogram("request_seconds", "From a request to its end.", _SECONDS)

    def count(self, figure: Figure, amount: int) -> None:
        """Records what the engine reports."""
        if figure == "step_sequences":
            self.step_sequences.observe(amount)
        else:
            getattr(self, figure).inc(amount)
