"""What the core and the installed plugins offer through the hooks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import msgspec
import pluggy

from ternkit._base import TernkitError, about, require, validated
from ternkit._files.single import is_single, read_single, write_single
from ternkit._networks import Spec
from ternkit._networks.adapted import AdaptedSpec, has_adapter
from ternkit._networks.cnn import CnnSpec
from ternkit._networks.decoder import DecoderSpec
from ternkit._networks.mlp import MlpSpec
from ternkit._networks.transformer import TransformerSpec
from ternkit._plugins.formats import AdapterFormat, Exporter, HfFamily, Oracle
from ternkit._plugins.hooks import INTERFACE_VERSION, BackendFinder, BackendOffer, Hooks, Importer, hookimpl
from ternkit._program import Backend, ReferenceBackend
from ternkit._tensors import Precision


class _Models:
    """The core's own architectures and its one-file safetensors format, as a plugin."""

    INTERFACE_VERSION = INTERFACE_VERSION

    @hookimpl
    def ternkit_architectures(self) -> list[type[Spec]]:
        return [DecoderSpec, TransformerSpec, MlpSpec, CnnSpec, AdaptedSpec]

    @hookimpl
    def ternkit_importers(self) -> list[Importer]:
        return [Importer("ternkit's .safetensors", is_single, lambda location: read_single(location, spec_from))]

    @hookimpl
    def ternkit_exporters(self) -> list[Exporter]:
        return [
            Exporter("safetensors", write_single, ".safetensors", holds_adapter=True, precisions=frozenset(Precision))
        ]


class _Reference:
    """The `reference` backend, as a plugin."""

    INTERFACE_VERSION = INTERFACE_VERSION

    @hookimpl
    def ternkit_backends(self) -> list[BackendOffer]:
        return [BackendOffer("reference", self._open_reference, priority=None)]

    @staticmethod
    def _open_reference(kernel: str | None, threads: int) -> Backend:
        require(kernel in (None, "numpy"), f"it has no kernel {kernel!r}")
        return ReferenceBackend(threads)


@dataclass
class Registry:
    backends: list[BackendOffer | BackendFinder] = field(default_factory=list)
    architectures: list[type[Spec]] = field(default_factory=list)
    importers: list[Importer] = field(default_factory=list)  # the highest priority first
    hf_families: list[HfFamily] = field(default_factory=list)
    exporters: list[Exporter] = field(default_factory=list)
    adapter_formats: list[AdapterFormat] = field(default_factory=list)
    oracles: list[Oracle] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # from a plugin's name to why it did not load

    def add(self, name: str, load: Callable[[], Any]) -> None:
        """Takes all that a plugin offers or, if any of that fails, nothing."""
        try:
            offers = _offers(load())
            names = [kind.__struct_config__.tag for kind in (*self.architectures, *offers["architectures"])]
            for tag in names:
                require(names.count(tag) == 1, f"the architecture {tag!r} exists already; give it a tag of its own")
        except Exception as error:
            self.failures[name] = f"{type(error).__name__}: {error}"
            return
        for kind, found in offers.items():
            getattr(self, kind).extend(found)
        self.importers.sort(key=lambda importer: -importer.priority)

    def failure_note(self) -> str:
        """The plugins that failed to load, for the end of a message about something that one may have offered."""
        return "".join(f" (plugin {name} failed to load: {reason})" for name, reason in self.failures.items())


def _offers(plugin: Any) -> dict[str, list[Any]]:
    """A plugin's answer to each hook. It has a manager of its own, so that one that fails takes no other with it."""
    version = getattr(plugin, "INTERFACE_VERSION", None)
    require(version in range(1, INTERFACE_VERSION + 1), f"it needs plugin interface {version}, not {INTERFACE_VERSION}")
    manager = pluggy.PluginManager("ternkit")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    manager.check_pending()
    hooks = vars(manager.hook).items()
    return {name.removeprefix("ternkit_"): [offer for answer in hook() for offer in answer] for name, hook in hooks}


@cache
def registry() -> Registry:
    found = Registry()
    found.add("models", _Models)  # first, so that a plugin which reuses a core architecture's name fails
    for entry in sorted(entry_points(group="ternkit"), key=lambda entry: entry.name):
        found.add(entry.name, entry.load)
    found.add("reference", _Reference)  # last, so that `ternkit backends` lists it after the fast ones
    return found


def spec_from(fields: Any) -> Spec:
    """A stored spec, given as plain data, as the checked spec of the architecture that its `type` names."""
    found = registry()
    invalid = "its spec is invalid, or from a newer ternkit"
    with about(invalid):
        name = validated(validated(fields, dict[str, Any]).get("type"), str)
    kind = next((kind for kind in found.architectures if kind.__struct_config__.tag == name), None)
    if not kind:
        missing = f"no installed plugin provides its architecture, {name[:80]!r}"
        raise TernkitError(f"{missing}; install the one that does, or a newer ternkit{found.failure_note()}")
    with about(invalid):
        spec = validated(fields, kind)
    if not has_adapter(spec):
        return spec
    require(not isinstance(spec.base, dict) or spec.base.get("type") != name, f"{invalid}: it has two adapters")
    return msgspec.structs.replace(spec, base=spec_from(spec.base))


def hf_families() -> list[HfFamily]:
    """The Hugging Face families that the installed plugins add."""
    return list(registry().hf_families)
