"""What an architecture is, and all that the core asks of one.

An architecture is a subclass of `Spec`. Its tag is the name that files store, its fields are the numbers of one model,
and `network` builds the layers.
"""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal

import msgspec

from ternkit._base import TernkitError
from ternkit._networks import shortlist
from ternkit._networks.layers import Layer, Parameter
from ternkit._networks.layout import Layout
from ternkit._program import Buffer, Builder, CacheShape
from ternkit._tensors import Precision

MAX_WIDTH = 131072  # exact int8 sums fit 32 bits up to this many inputs
MAX_LAYERS = 1024
MAX_COUNT = 1 << 24

Width = Annotated[int, msgspec.Meta(ge=1, le=MAX_WIDTH)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
TextPooling = Literal["last", "mean"]  # a text's embedding is its last token's state, or the mean of all its states


class Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="type"):
    """A spec, or a part of one. Files hold it as a JSON object whose `type` is the class's tag."""


class Spec(Stored, frozen=True):
    """Every number and choice that fixes a network's arithmetic."""

    @property
    def architecture(self) -> str:
        """The architecture's name, which is the class's tag."""
        return str(self.__struct_config__.tag)

    def network(self) -> "Network":
        """Builds the layers. Each architecture overrides it."""
        raise NotImplementedError


class Network(Layer, ABC):
    """A whole model's layers. It is a `LanguageModel` if it `takes_tokens`, and else a `Classifier`."""

    takes_tokens = False
    int8_inputs = False  # whether it was trained on inputs rounded to int8

    @abstractmethod
    def __call__(self, b: Builder) -> Buffer:
        """Emits the forward pass, and returns its result."""

    def outline(self) -> dict[str, list[str]]:
        """What `ternkit inspect` says of its layers: a few short lines under each label."""
        return {}

    def as_language_model(self) -> "LanguageModel":
        """Returns this network if it is a language model, and raises TernkitError if not."""
        raise TernkitError("this model is a classifier: it takes features, not tokens")

    def as_classifier(self) -> "Classifier":
        """Returns this network if it is a classifier, and raises TernkitError if not."""
        raise TernkitError("this is a language model: it takes tokens, not features")


class LanguageModel(Network):
    """From token ids to logits or, without a head, to the states that an embedding is made of."""

    takes_tokens = True
    vocabulary: int
    context: int  # the most tokens in a sequence
    longest_context: int  # that `set_context` takes
    window: int | None = None  # the shortest of its attention's windows
    width: int  # of a state
    has_head: bool
    pooling: TextPooling = "last"
    shortlist_head: Parameter | None = None  # the head's weight, if generation may approximate it by a shortlist

    def as_language_model(self) -> "LanguageModel":
        return self

    @abstractmethod
    def states(self, b: Builder) -> Buffer:
        """Emits all that comes before the head. The result is (rows that need a result, width)."""

    @abstractmethod
    def set_context(self, context: int) -> None:
        """Fits it to sequences of up to `context` tokens. Call it before anything is emitted."""

    @abstractmethod
    def cache_shape(self, slots: int, capacity: int, precision: Precision, chunk: int | None = None) -> CacheShape:
        """The cache for `slots` sequences of up to `capacity` tokens. A step takes `chunk` of them, or else all."""


class Classifier(Network):
    """From rows of features to a score for each class."""

    features: int
    classes: int
    image: tuple[int, int, int] | None = None  # height, width and channels, if the features are an image
    layout: Layout | None = None  # the names of its columns and classes, if it has them
    largest_batch = MAX_COUNT  # rows that a step may take

    def as_classifier(self) -> "Classifier":
        return self


def parameters_of(spec: Spec, derived: bool = False) -> list[Parameter]:
    """A model's parameters in the order of its file. Running statistics come last, and then any that are `derived`."""
    network = spec.network()
    parameters = sorted(network.parameters(), key=lambda parameter: parameter.role in ("mean", "variance"))
    if derived and network.takes_tokens:
        model = network.as_language_model()
        parameters += shortlist.parameters(model.vocabulary, model.width)
    return parameters


def spec_fields(spec: Spec) -> dict[str, Any]:
    """A spec as plain data. Unlike a file's, it has the fields that hold their defaults too."""
    return {"type": spec.architecture, **msgspec.to_builtins(msgspec.structs.asdict(spec))}
