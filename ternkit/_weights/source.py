"""A whole model as data, wherever it came from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from ternkit._networks import MAX_COUNT, Spec, parameters_of
from ternkit._tensors import Precision, Profile, Tensor


@dataclass(frozen=True)
class Text:
    """What turns text into ids and back, and what ends a reply."""

    tokenizer: bytes = b""  # a tokenizer.json or a .nnvocab image; empty for none
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # the template's bos_token and the like
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Source:
    """A model as data. `weights` has a tensor for each of `parameters_of(spec)`, in that order, and may be lazy.

    When `converted` is true, `profile.param` is the precision that the linear layers have. Otherwise it is the
    importer's request: the precision that conversion should give them.
    """

    spec: Spec
    weights: Mapping[str, Tensor]
    profile: Profile = field(default_factory=Profile)
    text: Text = field(default_factory=Text)
    origin: Mapping[str, object] = field(default_factory=dict)  # facts about the format, for `inspect`
    converted: bool = False  # the weights are as `profile` says, and include any derived tensors (the shortlist's)
    # For a model in training: the precision that packing gives back to tensors that are f32 or absent now.
    stored_as: Mapping[str, Precision] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Drops stop ids beyond any vocabulary: they never occur, and would fit no array of ids."""
        possible = tuple(token for token in self.text.stop_ids if 0 <= token < MAX_COUNT)
        object.__setattr__(self, "text", replace(self.text, stop_ids=possible))


def requested_precision(source: Source) -> Precision | None:
    """What the importer wants the linear layers to become. None if they are to stay, as ternary ones do."""
    return None if source.converted or source.profile.param is Precision.T1_58 else source.profile.param


def as_stored(source: Source) -> Source:
    """`source` without its importer's request: the profile says what the linear layers are."""
    if not requested_precision(source):
        return source
    first = next(parameter for parameter in parameters_of(source.spec) if parameter.role == "linear")
    profile = replace(source.profile, param=source.weights[first.name].effective)
    return replace(source, profile=profile, converted=True)


def digest_of(source: Source) -> str:
    """The SHA-256 of a model's spec and parameters."""
    digest = hashlib.sha256(msgspec.json.encode(source.spec))
    for parameter in parameters_of(source.spec):
        tensor = source.weights[parameter.name]
        digest.update(tensor.data.view(np.uint8).data)
        if tensor.scales:
            digest.update(tensor.scales.values.view(np.uint8).data)
        tensor.release()
    return digest.hexdigest()
