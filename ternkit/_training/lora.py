"""Training an adapter: what a user asks of it, its first values, and its default rate."""

import math
import re
from fnmatch import fnmatchcase
from typing import Annotated

import msgspec
import numpy as np

from ternkit._base import require
from ternkit._networks import Positive, Spec
from ternkit._networks.adapted import Rank, adaptable_weights, has_adapter, low_ranks
from ternkit._tensors import Precision
from ternkit._training.options import MAX_PATTERNS
from ternkit._weights import Conversion, Source
from ternkit._weights.adapters import Factors, with_adapter
from ternkit._weights.latents import with_writable_adapter

_RATE = 1e-3
_TERNARY_RATE = 0.4  # times the root of a weight's mean magnitude over its inputs
_SAMPLED_ROWS = 16  # of each weight, to find that magnitude


class LoraOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The options that shape an adapter. A model's spec holds what they led to, so a checkpoint need not."""

    lora: Rank | None = None
    lora_alpha: Positive | None = None
    lora_targets: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_PATTERNS)] = ()
    merge: bool = False

    def applies_to(self, spec: Spec) -> bool:
        """Whether a run on this model trains an adapter. Raises TernkitError for options that do not fit the model."""
        if not has_adapter(spec):
            require(self.lora or self == LoraOptions(), "--lora-alpha, --lora-targets and --merge need --lora")
            return bool(self.lora)
        updates = spec.adapter
        fits = {
            "--lora": all(self.lora in (None, update.rank) for update in updates),
            "--lora-alpha": all(self.lora_alpha in (None, update.alpha) for update in updates),
            "--lora-targets": not self.lora_targets or set(self.targets(spec.base)) == {u.weight for u in updates},
            "--merge": not self.merge or spec.merge_seed is not None,
        }
        flags = ", ".join(flag for flag, fit in fits.items() if not fit)
        require(not flags, f"the model has an adapter already, which was made with another {flags}; resume its base")
        return True

    def targets(self, base: Spec) -> list[str]:
        """The weights to update: those of all linear layers, or those that a pattern of `lora_targets` names."""
        weights = {name: weight for name, (_, weight) in adaptable_weights(base).items()}
        if not self.lora_targets:
            return [name for name, weight in weights.items() if weight.role == "linear"]
        chosen = set[str]()
        for pattern in (part for given in self.lora_targets for part in given.split(",")):
            matches = {name for name in weights if _is_named(name, pattern)}
            layers = ", ".join(dict.fromkeys(re.sub(r"^blocks\.\d+\.|\.weight$", "", name) for name in weights))
            require(matches, f"--lora-targets: no linear layer matches {pattern[:80]!r}; there are {layers[:400]}")
            chosen |= matches
        return [name for name in weights if name in chosen]


def _is_named(weight: str, pattern: str) -> bool:
    """Whether `pattern` matches the name of a weight or of its layer, or the last parts of one."""
    names = (weight, weight.removesuffix(".weight"))
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for name in names)


def with_trainable_adapter(conversion: Conversion, options: LoraOptions, seed: int) -> Source:
    """The converted model as it is stored, with a writable adapter: a copy of its own, or else a new one."""
    source = conversion.after()
    if not has_adapter(source.spec):
        source = with_adapter(source, _new_adapter(source.spec, options, seed), seed if options.merge else None)
    return with_writable_adapter(source)


def _new_adapter(base: Spec, options: LoraOptions, seed: int) -> dict[str, Factors]:
    """A is random, as in PEFT, and B is zero, so the model starts as its base."""
    rank = options.lora
    assert rank
    random = np.random.default_rng(seed)
    owners = adaptable_weights(base)
    adapter = {}
    for name in options.targets(base):
        layer, weight = owners[name]
        outputs, inputs = weight.shape
        a = (2 * random.random((layer.experts * rank, inputs), np.float32) - 1) / math.sqrt(inputs)
        adapter[name] = Factors(a=a, b=np.zeros((outputs, rank), np.float32), alpha=options.lora_alpha or rank)
    return adapter


def default_rate(source: Source) -> float:
    """The rate of A and B. It follows the size of ternary weights, which differs a hundredfold between models."""
    rates = []
    for update in low_ranks(source.spec):
        weight = source.weights[update.weight.name]
        if weight.effective is Precision.T1_58:
            size = np.abs(weight.floats(slice(_SAMPLED_ROWS))).mean(dtype=np.float64)
            rates.append(_TERNARY_RATE * math.sqrt(size / weight.shape[1]))
            weight.release()
    return float(f"{np.median(rates or [0]):.2g}") or _RATE
