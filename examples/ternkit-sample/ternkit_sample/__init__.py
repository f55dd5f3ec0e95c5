"""The entry module. Every ternkit command imports it, so a real plugin's heavy imports go inside functions."""

from ternkit.plugin import BackendOffer, Exporter, Importer, hookimpl
from ternkit_sample import npz
from ternkit_sample.popcount import PopcountBackend

INTERFACE_VERSION = 3  # the one that this plugin was written for


@hookimpl
def ternkit_backends() -> list[BackendOffer]:
    return [BackendOffer("popcount", PopcountBackend, priority=None)]


@hookimpl
def ternkit_importers() -> list[Importer]:
    return [Importer("ReLU networks in .npz", lambda name: name.lower().endswith(".npz"), npz.read)]


@hookimpl
def ternkit_exporters() -> list[Exporter]:
    return [Exporter("npz", npz.write, ".npz")]
