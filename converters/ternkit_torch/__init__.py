"""Any model as a trainable `torch.nn.Module`, and back. docs/pytorch.md says how to train one."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, TypeVar

from ternkit.plugin import Importer, hookimpl, read_trainable, require, require_extra
from ternkit_torch._state import is_state_dict, read_state_dict

if TYPE_CHECKING:
    import torch

    from ternkit_torch._layers import BitLinear
    from ternkit_torch._model import Model

__all__ = ["BitLinear", "load", "ternarize"]
INTERFACE_VERSION = 2
_Module = TypeVar("_Module", bound="torch.nn.Module")


def load(path: str | PathLike[str], *, precision: str | None = None, activations: str | None = None) -> "Model":
    """Opens whatever `ternkit.load` does, with f32 latents for parameters.

    `precision` is what the linear layers round to, if not the model's own.
    `activations="f32"` turns off all rounding of activations.
    """
    require_extra("torch", "ternkit_torch", "torch")
    require(activations in {None, "f32"}, "activations must be 'f32' or None")
    from ternkit_torch._model import Classifier, Decoder

    source = read_trainable(path, precision)
    kind = Decoder if source.spec.network().takes_tokens else Classifier
    return kind(source, rounding=not activations)


def ternarize(module: _Module, *, skip: Sequence[str] = ()) -> _Module:
    """Swaps each `nn.Linear` inside `module` for a `BitLinear` with the same parameters, and returns `module`.

    `skip` names layers that stay, with * as a wildcard. So does the output head of a model of transformers,
    whose `save_pretrained` then writes a folder that `ternkit.convert` packs.
    """
    require_extra("torch", "ternkit_torch", "torch")
    from ternkit_torch import _own

    _own.ternarize(module, [skip] if isinstance(skip, str) else skip)
    return module


def __getattr__(name: str) -> type:
    """Imports `BitLinear` on first use. Every command imports this package, so PyTorch must wait."""
    if name != "BitLinear":
        raise AttributeError(name)
    require_extra("torch", "ternkit_torch", "torch")
    from ternkit_torch._layers import BitLinear

    return BitLinear


@hookimpl
def ternkit_importers() -> list[Importer]:
    return [Importer("state dicts of ternkit_torch in safetensors", is_state_dict, read_state_dict, priority=1)]
