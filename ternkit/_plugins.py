"""The hooks, and finding a backend or an importer through them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy

from ternkit._backend import Backend
from ternkit._errors import TernkitError, require
from ternkit._reference import ReferenceBackend
from ternkit._source import Source
from ternkit._threads import thread_count

INTERFACE_VERSION = 1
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


@dataclass(frozen=True)
class Importer:
    description: str  # what it reads, for messages
    accepts: Callable[[str], bool]
    read: Callable[[str], Source]


class _Hooks:
    @_hookspec
    def ternkit_backends(self) -> list[BackendOffer]:
        """The backends that this plugin provides."""
        raise NotImplementedError

    @_hookspec
    def ternkit_importers(self) -> list[Importer]:
        """The checkpoint formats that this plugin reads."""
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
    backends: list[BackendOffer] = field(default_factory=list)
    importers: list[Importer] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # plugin to reason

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
        except Exception as error:
            self.failures[name] = f"{type(error).__name__}: {error}"
        else:
            self.backends += backends
            self.importers += importers

    def failure_note(self) -> str:
        return "".join(f" (plugin {name} failed to load: {reason})" for name, reason in self.failures.items())


@cache
def registry() -> Registry:
    found = Registry()
    for entry in sorted(entry_points(group="ternkit"), key=lambda entry: entry.name):
        found.add(entry.name, entry.load)
    found.add("built-in", _BuiltIn)
    return found


def open_backend(choice: str, threads: int | None = None) -> Backend:
    """`choice` is `auto`, a backend or a family, with an optional `:KERNEL`."""
    name, _, kernel = choice.partition(":")
    found, count = registry(), thread_count(threads)
    offers = [o for o in found.backends if name in (o.name, o.family) or (name == "auto" and o.priority is not None)]
    names = dict.fromkeys(["auto", *(n for offer in found.backends for n in (offer.family, offer.name) if n)])
    require(offers, f"no backend {name!r}; choose from {', '.join(names)}{found.failure_note()}")
    reasons = []
    for offer in sorted(offers, key=lambda offer: -(offer.priority or 0)):
        try:
            return offer.open(kernel or None, count)
        except TernkitError as error:
            reasons.append(str(error))
    raise TernkitError(f"backend {choice} is unavailable: {reasons[-1]}")


def describe_backends() -> list[dict[str, Any]]:
    absent = {"available": False, "int8_dot": False, "int8_dot_accelerated": False}
    rows = []
    for offer in registry().backends:
        try:
            rows.append({"name": offer.name, "available": True} | offer.open(None, thread_count(None)).describe())
        except TernkitError as error:
            rows.append({"name": offer.name, **absent, "reason": str(error)})
    return rows + [
        {"name": f"plugin {name}", **absent, "reason": reason} for name, reason in registry().failures.items()
    ]
