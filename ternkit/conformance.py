"""Tests that a backend computes what the `reference` backend does.

@pytest.mark.parametrize("case", conformance.cases(interface=3))
def test_conforms(case):
    conformance.check(case, "my-backend")
"""

from ternkit._base import checks_arguments, require
from ternkit._conformance import CASES, interfaces
from ternkit._plugins.backends import open_backend
from ternkit._plugins.hooks import INTERFACE_VERSION

__all__ = ["cases", "check"]


@checks_arguments
def cases(interface: int = 1) -> list[str]:
    """The names of the cases for a backend with the ops of that version of the plugin interface."""
    require(interface in range(1, INTERFACE_VERSION + 1), f"there is no plugin interface {interface}")
    if interface == 1:
        return interfaces.OF_INTERFACE_1.split()
    return [case for case in CASES if interface >= 3 or case not in interfaces.ADDED_IN_3.split()]


@checks_arguments
def check(case: str, backend: str) -> None:
    """Raises AssertionError if `backend`, named as for `ternkit.load`, fails one of `cases()`."""
    require(case in CASES, f"no conformance case {case!r}")
    CASES[case](lambda threads: open_backend(backend, threads))
