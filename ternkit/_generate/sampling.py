"""Choosing a token from logits. Nothing here sorts the whole vocabulary."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ternkit._base import require
from ternkit._tensors import check_result

if TYPE_CHECKING:
    from ternkit._generate.grammar import Grammar

_BLOCK = 256
MAX_PENALTY = 1e9  # and its inverse the least, so that no logit leaves f32's range


def check_integer(name: str, value: int) -> None:
    """Requires a whole number from 0 up. The messages leave it out, since Python refuses to print a huge one."""
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    require(value >= 0, f"{name} must be 0 or more")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


@dataclass(frozen=True)
class Sampling:
    """The options of sampling. They apply in this order, as in transformers."""

    repetition_penalty: float = 1.0
    temperature: float = 0.7  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("repetition_penalty", "temperature", "top_p", "min_p"):
            if not isinstance(value := getattr(self, name), int | float | np.integer | np.floating):
                raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        require(
            1 / MAX_PENALTY <= self.repetition_penalty <= MAX_PENALTY,
            f"the repetition penalty must be between {1 / MAX_PENALTY:g} and {MAX_PENALTY:g}",
        )
        require(0 <= self.temperature < math.inf, "the temperature must be finite, and 0 or more")
        require(0 < self.top_p <= 1, "top-p must be above 0 and at most 1")
        require(0 <= self.min_p <= 1, "min-p must be between 0 and 1")
        check_integer("top-k", self.top_k)
        if self.seed is not None:
            check_integer("the seed", self.seed)


class Bias:
    """OpenAI's additions to the logits: fixed ones, and penalties on the tokens that one reply has used."""

    def __init__(self, fixed: np.ndarray | None, frequency: float, presence: float) -> None:
        self._fixed = fixed  # (vocabulary,)
        self._frequency = frequency
        self._presence = presence
        self._penalties: dict[int, float] = {}

    def apply(self, logits: np.ndarray) -> None:
        if self._fixed is not None:
            logits += self._fixed
        logits[list(self._penalties)] -= list(self._penalties.values())

    def accept(self, token: int) -> None:
        self._penalties[token] = self._penalties.get(token, self._presence) + self._frequency


class Sampler:
    """Chooses each token of one reply, under an optional bias and grammar."""

    def __init__(self, options: Sampling, grammar: "Grammar | None" = None, bias: Bias | None = None) -> None:
        self._options = options
        self._random = np.random.default_rng(options.seed)
        self.grammar = grammar
        self._rules = [rule for rule in (bias, grammar) if rule]

    @property
    def complete(self) -> bool:
        """Whether the grammar allows no more text."""
        return self.grammar is not None and self.grammar.complete

    def __call__(self, logits: np.ndarray, history: np.ndarray) -> int:
        """Chooses the token that follows the ids `history`. It overwrites `logits`, and draws one number at most."""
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
        check_result(logits[best])
        if self._options.temperature == 0:
            return best
        tokens, weights = self.candidates(logits, logits[best])
        chosen = self._draw(weights)
        return chosen if tokens is None else int(tokens[chosen])

    def candidates(self, logits: np.ndarray, peak: float) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that pass the filters (None for all), and their weights, of which the largest is 1."""
        options = self._options
        tokens = None
        top_k = int(options.top_k)
        if 0 < top_k < len(logits):
            tokens = np.argpartition(logits, -top_k)[-top_k:]
            logits = logits[tokens]
        with np.errstate(over="ignore"):
            weights = logits - peak
            weights /= np.float32(min(max(options.temperature, 1e-30), 1e30))
            np.exp(weights, out=weights)
        if options.top_p == 1 and options.min_p == 0:
            return tokens, weights
        kept = _nucleus(weights, options.top_p) if options.top_p < 1 else np.arange(len(weights))
        kept = kept[weights[kept] >= options.min_p]
        return kept if tokens is None else tokens[kept], weights[kept]

    def _draw(self, weights: np.ndarray) -> int:
        """A random index, by weight. It finds a block first, since a running sum over all of them is slow."""
        ends = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
        target = self._random.random() * ends[-1]
        block = int(ends.searchsorted(target, side="right"))
        inside = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
        start = ends[block - 1] if block else 0
        share = (target - start) / (ends[block] - start)
        return block * _BLOCK + int(inside.searchsorted(share * inside[-1], side="right"))


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest heaviest entries that hold `share` of the weight. Only those above a falling floor are sorted."""
    wanted = share * weights.sum(dtype=np.float64)
    for floor in (1e-2, 1e-4, 1e-6, 0):
        heavy = np.flatnonzero(weights > floor)
        if weights[heavy].sum(dtype=np.float64) >= wanted:
            break
    heavy = heavy[np.argsort(-weights[heavy], kind="stable")]
    return heavy[: weights[heavy].cumsum(dtype=np.float64).searchsorted(wanted) + 1]
