"""Choosing a token from logits. Nothing here sorts the whole vocabulary."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ternkit._errors import require

if TYPE_CHECKING:
    from ternkit._grammar import Grammar

_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, as in transformers."""

    repetition_penalty: float = 1.0
    temperature: float = 0.7  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require(
            0 < self.repetition_penalty < math.inf,
            f"the repetition penalty must be positive, not {self.repetition_penalty}",
        )
        require(0 <= self.temperature < math.inf, f"the temperature must be 0 or more, not {self.temperature}")
        require(self.top_k >= 0, f"top-k must be 0 or more, not {self.top_k}")
        require(0 < self.top_p <= 1, f"top-p must be above 0 and at most 1, not {self.top_p}")
        require(0 <= self.min_p <= 1, f"min-p must be between 0 and 1, not {self.min_p}")
        require(self.seed is None or self.seed >= 0, f"the seed must be 0 or more, not {self.seed}")


class Bias:
    """OpenAI's additions to the logits: fixed ones, and penalties on the tokens that one reply has used."""

    def __init__(self, fixed: Mapping[int, float], frequency: float, presence: float) -> None:
        self._totals, self._frequency, self._presence = dict(fixed), frequency, presence
        self._used: set[int] = set()

    def apply(self, logits: np.ndarray) -> None:
        logits[list(self._totals)] += list(self._totals.values())

    def accept(self, token: int) -> None:
        self._totals[token] = self._totals.get(token, 0) - self._frequency - self._presence * (token not in self._used)
        self._used.add(token)


class Sampler:
    def __init__(self, options: Sampling, grammar: "Grammar | None" = None, bias: Bias | None = None) -> None:
        self._options, self._random = options, np.random.default_rng(options.seed)
        self.grammar, self._rules = grammar, [rule for rule in (bias, grammar) if rule]

    @property
    def complete(self) -> bool:
        """Whether the grammar allows no more text."""
        return self.grammar is not None and self.grammar.complete

    def __call__(self, logits: np.ndarray, history: np.ndarray) -> int:
        """Overwrites `logits`, and draws one random number at most."""
        for rule in self._rules:
            rule.apply(logits)
        token = self._pick(logits, history)
        for rule in self._rules:
            rule.accept(token)
        return token

    def _pick(self, logits: np.ndarray, history: np.ndarray) -> int:
        penalty = self._options.repetition_penalty
        if penalty != 1:
            seen = logits[history]
            logits[history] = np.where(seen < 0, seen * penalty, seen / penalty)
        best = int(logits.argmax())
        require(math.isfinite(logits[best]), "the model computed NaN or infinity: its weights are broken")
        if self._options.temperature == 0:
            return best
        tokens, weights = self.candidates(logits, logits[best])
        chosen = self._draw(weights)
        return chosen if tokens is None else int(tokens[chosen])

    def candidates(self, logits: np.ndarray, peak: float) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that pass the filters (None for all), and their weights, of which the largest is 1."""
        options, tokens = self._options, None
        if 0 < options.top_k < len(logits):
            tokens = np.argpartition(logits, -options.top_k)[-options.top_k :]
            logits = logits[tokens]
        with np.errstate(over="ignore"):
            weights = np.exp((logits - peak) / np.float32(max(options.temperature, 1e-30)))
        if options.top_p == 1 and options.min_p == 0:
            return tokens, weights
        kept = _nucleus(weights, options.top_p) if options.top_p < 1 else np.arange(len(weights))
        kept = kept[weights[kept] >= options.min_p]
        return kept if tokens is None else tokens[kept], weights[kept]

    def _draw(self, weights: np.ndarray) -> int:
        """Finds a block and then a place in it: a running sum over all would cost more than the exponentials."""
        ends = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
        target = self._random.random() * ends[-1]
        block = int(ends.searchsorted(target, side="right"))
        inside = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
        start = ends[block - 1] if block else 0
        return block * _BLOCK + int(
            inside.searchsorted((target - start) / (ends[block] - start) * inside[-1], side="right")
        )


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest heaviest entries that hold `share` of the weight. Only those above a falling floor are sorted."""
    wanted = share * weights.sum(dtype=np.float64)
    for floor in (1e-2, 1e-4, 1e-6, 0):
        heavy = np.flatnonzero(weights > floor)
        if weights[heavy].sum(dtype=np.float64) >= wanted:
            break
    heavy = heavy[np.argsort(-weights[heavy], kind="stable")]
    return heavy[: weights[heavy].cumsum(dtype=np.float64).searchsorted(wanted) + 1]
