"""The hooks, and what the installed plugins offer through them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy

from ternkit._base.errors import require
from ternkit._plugins.formats import Exporter, Oracle
from ternkit._program.backend import Backend
from ternkit._program.reference import ReferenceBackend
from ternkit._weights.source import Source

INTERFACE_VERSION = 2  # it adds exporters and oracles
hookimpl = pluggy.HookimplMarker("ternkit")
_hookspec = pluggy.HookspecMarker("ternkit")


@dataclass(frozen=True)
class BackendOffer:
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


@dataclass(frozen=True)
class Importer:
    description: str  # what it reads, for messages
    accepts: Callable[[str], bool]
    read: Callable[[str], Source]
    priority: int = 0  # of those that accept a name, the highest reads it


class _Hooks:
    @_hookspec
    def ternkit_backends(self) -> list[BackendOffer | BackendFinder]:
        """The backends that this plugin provides."""
        raise NotImplementedError

    @_hookspec
    def ternkit_importers(self) -> list[Importer]:
        """The checkpoint formats that this plugin reads."""
        raise NotImplementedError

    @_hookspec
    def ternkit_exporters(self) -> list[Exporter]:
        """The formats that this plugin writes."""
        raise NotImplementedError

    @_hookspec
    def ternkit_oracles(self) -> list[Oracle]:
        """The runtimes that this plugin's formats come from."""
        raise NotImplementedError


class _BuiltIn:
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
    importers: list[Importer] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # plugin to reason
    exporters: list[Exporter] = field(default_factory=list)
    oracles: list[Oracle] = field(default_factory=list)

    def add(self, name: str, load: Callable[[], Any]) -> None:
        """Each plugin has a manager of its own, so that one that fails takes no other with it."""
        try:
            plugin = load()
            version = getattr(plugin, "INTERFACE_VERSION", None)
            require(
                version in range(1, INTERFACE_VERSION + 1),
                f"it needs plugin interface {version}, not {INTERFACE_VERSION}",
            )
            manager = pluggy.PluginManager("ternkit")
            manager.add_hookspecs(_Hooks)
            manager.register(plugin)
            manager.check_pending()
            backends = [offer for offers in manager.hook.ternkit_backends() for offer in offers]
            importers = [importer for found in manager.hook.ternkit_importers() for importer in found]
            exporters = [exporter for found in manager.hook.ternkit_exporters() for exporter in found]
            oracles = [oracle for found in manager.hook.ternkit_oracles() for oracle in found]
        except Exception as error:
            self.failures[name] = f"{type(error).__name__}: {error}"
        else:
            self.backends += backends
            self.importers += importers
            self.importers.sort(key=lambda importer: -importer.priority)
            self.exporters += exporters
            self.oracles += oracles

    def failure_note(self) -> str:
        return "".join(f" (plugin {name} failed to load: {reason})" for name, reason in self.failures.items())


@cache
def registry() -> Registry:
    found = Registry()
    for entry in sorted(entry_points(group="ternkit"), key=lambda entry: entry.name):
        found.add(entry.name, entry.load)
    found.add("built-in", _BuiltIn)
    return found
