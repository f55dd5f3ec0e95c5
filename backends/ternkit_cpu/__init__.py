"""The native CPU backends. This package has no public names: reach it through `ternkit.load`."""

from functools import partial

from ternkit.plugin import Backend, BackendOffer, hookimpl

INTERFACE_VERSION = 1


def _open(name: str, kernel: str | None, threads: int) -> Backend:
    from ternkit_cpu._backend import CpuBackend

    return CpuBackend(name, kernel, threads)


@hookimpl
def ternkit_backends() -> list[BackendOffer]:
    priorities = {"cpu-avx2": 20, "cpu-neon": 20, "cpu-portable": 10}
    return [BackendOffer(name, partial(_open, name), priority, "cpu") for name, priority in priorities.items()]
