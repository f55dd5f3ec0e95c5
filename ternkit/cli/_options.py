"""Options that several verbs share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

from ternkit._base import require
from ternkit._generate.sampling import Sampling
from ternkit._runtime.runtime import ACTIVATIONS, CACHE_PRECISIONS, POOLINGS
from ternkit._tensors import PRESETS, PROFILE_FIELDS, Precision, Profile, ProfileField

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
POSITIVE = click.IntRange(min=1)
NON_NEGATIVE = click.IntRange(min=0)


def together(*options: Decorator) -> Decorator:
    """Several options as one decorator."""
    return lambda function: reduce(lambda decorated, option: option(decorated), reversed(options), function)


def default(*names: str, default: object, help: str, **settings: Any) -> Decorator:
    """An option whose help shows its default."""
    return click.option(*names, default=default, help=help, show_default=True, **settings)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
device = together(
    default("--backend", default="auto", help="One of `ternkit backends`, or cpu; add :KERNEL to force a kernel."),
    click.option("--threads", type=int, help="[default: the physical cores that this process may use]"),
    click.option("--device", metavar="GPU", help="A GPU's number, from 0, or part of its name.  [default: the best]"),
)
activations = click.option(
    "--activations", type=click.Choice(ACTIVATIONS), help="f32 turns off all rounding of activations."
)
adapter = click.option("--adapter", metavar="PATH", help="Apply this LoRA: PEFT's folder, a GGUF file or a .nnmodel.")
# These are named as the arguments of `load`.
loading = together(
    device,
    activations,
    adapter,
    click.option("--kv-cache", type=click.Choice(CACHE_PRECISIONS), help="[default: f16]"),
)
exact_head = click.option("--exact-head", is_flag=True, help="Score every token exactly, not only the likeliest.")
pooling = click.option(
    "--pooling", type=click.Choice(POOLINGS), help="Embed the last token's state, or the mean.  [default: the model's]"
)
guessing = together(
    default("--speculate", default=0, help="Guess this many tokens a step from the text so far; same result."),
    click.option("--draft", metavar="MODEL", help="A smaller model that guesses tokens; same result."),
)
inline_reasoning = click.option("--inline-reasoning", is_flag=True, help="Leave a model's reasoning in its answer.")
decoding = together(
    default("--temperature", default=Sampling.temperature, help="0 always takes the likeliest token."),
    default("--top-k", default=Sampling.top_k, help="Keep this many tokens; 0 keeps all."),
    default("--top-p", default=Sampling.top_p, help="Keep the likeliest tokens that add up to this."),
    default("--min-p", default=Sampling.min_p, help="Drop tokens less likely than this share of the best."),
    default("--repetition-penalty", default=Sampling.repetition_penalty, help="Above 1 discourages seen tokens."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", multiple=True, help="End before this text. May be repeated."),
    guessing,
    exact_head,
)


def take_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the fields of `Sampling` from a command's options, and returns them."""
    return {name: options.pop(name) for name in Sampling.__dataclass_fields__}


def profile_changes() -> dict[ProfileField, Precision]:
    """What the `precision` options of the running command ask for."""
    return click.get_current_context().meta.setdefault("ternkit.profile", {})


# click calls these in the order of the command line, so later options override earlier ones.
def _apply_preset(context: click.Context, option: click.Parameter, count: int) -> None:
    require(count <= 1, f"{option.opts[0]} is given twice")
    if count:
        profile_changes().update({key: getattr(PRESETS[str(option.name)], key) for key in PROFILE_FIELDS})
        del profile_changes()["optimizer"]  # back to its default, which commands without one accept too


def _apply_precision(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
    require(len(values) <= 1, f"{option.opts[0]} is given twice")
    key = next(key for key in PROFILE_FIELDS if f"precision_{key}" == option.name)
    for value in values:
        profile_changes()[key] = Precision.parse(value)
        Profile().overridden(profile_changes())


def _precision(key: ProfileField, purpose: str, *aliases: str) -> Decorator:
    names = (*aliases, f"--precision-{key}", f"precision_{key}")
    return click.option(*names, metavar="P", multiple=True, expose_value=False, callback=_apply_precision, help=purpose)


def _preset(name: str, purpose: str) -> Decorator:
    return click.option(f"--{name}", name, count=True, expose_value=False, callback=_apply_preset, help=purpose)


precision = together(
    _precision("param", "Of the linear layers' weights: t1_58, i4, i5, i6, i8, f16, bf16 or f32.", "--precision"),
    _precision("compute", "Of products and activations: f16 or f32."),
    _precision("stable", "Of norms, softmax and loss: f16 or f32."),
    _precision("optimizer", "Of the optimiser's state: f16 or f32."),
    _preset("f16", "Preset: param and compute f16, the others f32."),
    _preset("t1_58", "Preset: param t1_58, compute f16, the others f32."),
)
