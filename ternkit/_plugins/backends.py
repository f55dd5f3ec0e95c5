"""Choosing a backend and a device among those that the plugins offer."""

from typing import Any

from ternkit._base import TernkitError, notes, require, thread_count
from ternkit._plugins.hooks import BackendFinder, BackendOffer
from ternkit._plugins.registry import registry
from ternkit._program import Backend


def backend_names() -> list[str]:
    """The names of all backends and of their families, each once."""
    names = []
    for entry in registry().backends:
        if isinstance(entry, BackendOffer) and entry.family:
            names.append(entry.family)
        names.append(entry.name)
    return list(dict.fromkeys(names))


def _offers(name: str, wants_device: bool) -> list[BackendOffer]:
    """The offers that `auto`, a backend or a family stands for. One without a device fails only if it is named."""
    offers = []
    for entry in registry().backends:
        if isinstance(entry, BackendOffer):
            if name in ("auto", entry.name, entry.family):
                offers.append(entry)
        elif name == entry.name or (name == "auto" and (wants_device or entry.worth_searching())):
            try:
                offers += entry.find()
            except TernkitError as error:
                require(name == "auto", f"backend {name} is unavailable: {error}")
    return offers


def _on_device(offers: list[BackendOffer], device: str, choice: str) -> list[BackendOffer]:
    gpus = [offer for offer in offers if offer.device]
    require(gpus, f"backend {choice} has no GPU for --device to choose; see `ternkit backends`")
    if device.isdecimal():
        chosen = [offer for number, offer in enumerate(gpus) if str(number) == device]
    else:
        chosen = [offer for offer in gpus if device.casefold() in str(offer.device).casefold()]
    listed = "; ".join(f"{number}: {offer.device}" for number, offer in enumerate(gpus))
    require(len(chosen) == 1, f"{len(chosen) or 'no'} devices match {device!r}; choose from {listed}")
    return chosen


def open_backend(choice: str, threads: int | None = None, device: int | str | None = None) -> Backend:
    """Opens `auto`, a backend or a family, with an optional `:KERNEL`. `device` is a number or part of a name."""
    name, _, kernel = str.partition(choice, ":")  # a TypeError for anything but a string
    found = registry()
    count = thread_count(threads)
    offers = _offers(name, device is not None)
    require(offers, f"no backend {name!r}; choose from auto, {', '.join(backend_names())}{found.failure_note()}")
    if device is not None:
        offers = _on_device(offers, str(device), choice)
    elif name == "auto":
        offers = [offer for offer in offers if offer.priority is not None]
        require(offers, f"no backend is available{found.failure_note()}")
    reasons = []
    for offer in sorted(offers, key=lambda offer: -(offer.priority or 0)):
        try:
            return offer.open(kernel or None, count)
        except TernkitError as error:
            reasons.append(str(error))
            meant = name != "auto" or not kernel  # auto:avx2 does not mean a GPU
            if offer.device and len(reasons) < len(offers) and meant:
                notes.warning(f"Not using {offer.device}: {error}")
    raise TernkitError(f"backend {choice} is unavailable: {reasons[-1]}")


def _unavailable(name: str, reason: object) -> dict[str, Any]:
    return {"name": name, "available": False, "int8_dot": False, "int8_dot_accelerated": False, "reason": str(reason)}


def _describe(entry: BackendOffer | BackendFinder) -> list[dict[str, Any]]:
    try:
        if isinstance(entry, BackendFinder):
            return [row for offer in entry.find() for row in _describe(offer)]
        return [{"name": entry.name, "available": True} | entry.open(None, thread_count(None)).describe()]
    except TernkitError as error:
        return [_unavailable(entry.name, error)]


def describe_backends() -> list[dict[str, Any]]:
    found = registry()
    failures = [_unavailable(f"plugin {name}", reason) for name, reason in found.failures.items()]
    return [row for entry in found.backends for row in _describe(entry)] + failures
