"""The hooks that a plugin answers, and what it answers with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import pluggy

from ternkit._networks import Spec
from ternkit._plugins.formats import AdapterFormat, Exporter, HfFamily, Oracle
from ternkit._program import Backend
from ternkit._weights import Source

INTERFACE_VERSION = 3  # 2 added exporters and oracles, and 3 architectures, HF families and adapter formats
hookimpl = pluggy.HookimplMarker("ternkit")
_hookspec = pluggy.HookspecMarker("ternkit")


@dataclass(frozen=True)
class BackendOffer:
    """A backend that a plugin provides, under the name that `--backend` takes."""

    name: str
    # Takes the kernel that the user named after a colon, if any, and a thread count.
    # Raises TernkitError with the reason where the backend cannot run.
    open: Callable[[str | None, int], Backend]
    priority: int | None  # `auto` takes the highest that opens; None: only when named
    family: str | None = None  # a second name, which stands for the best of its members
    device: str | None = None  # the name of the GPU, which `--device` chooses by


@dataclass(frozen=True)
class BackendFinder:
    """A backend that has to look for its devices. It is asked only when it may be chosen."""

    name: str
    find: Callable[[], list[BackendOffer]]  # one for each device, or TernkitError with the reason for none
    # A quick test. Where it is false, `auto` saves the search, unless the user has named a device.
    worth_searching: Callable[[], bool] = field(default=lambda: True, kw_only=True)


@dataclass(frozen=True)
class Importer:
    """A format to read. `accepts` and `read` take a model's location: a path, or a name such as a hub id."""

    description: str  # what it reads, for messages
    accepts: Callable[[str], bool]
    read: Callable[[str], Source]
    priority: int = 0  # of those that accept a name, the highest reads it


class Hooks(Protocol):
    """Each hook `ternkit_NAME` fills the registry's list `NAME`."""

    @_hookspec
    def ternkit_architectures(self) -> list[type[Spec]]:
        """The architectures that this plugin adds. Each class gives a name, a spec's fields and a network."""

    @_hookspec
    def ternkit_backends(self) -> list[BackendOffer | BackendFinder]:
        """The backends that this plugin provides."""

    @_hookspec
    def ternkit_importers(self) -> list[Importer]:
        """The checkpoint formats that this plugin reads."""

    @_hookspec
    def ternkit_hf_families(self) -> list[HfFamily]:
        """The architectures of transformers that this plugin teaches the Hugging Face importer."""

    @_hookspec
    def ternkit_exporters(self) -> list[Exporter]:
        """The formats that this plugin writes."""

    @_hookspec
    def ternkit_adapter_formats(self) -> list[AdapterFormat]:
        """The formats of adapters that this plugin reads and writes."""

    @_hookspec
    def ternkit_oracles(self) -> list[Oracle]:
        """The runtimes that this plugin's formats come from."""
