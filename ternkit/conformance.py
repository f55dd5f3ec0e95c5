"""Holds a backend to `reference`.

@pytest.mark.parametrize("case", conformance.cases())
def test_conforms(case):
    conformance.check(case, "my-backend")
"""

from ternkit._choice import open_backend
from ternkit._conformance import CASES
from ternkit._errors import require

__all__ = ["cases", "check"]


def cases() -> list[str]:
    return list(CASES)


def check(case: str, backend: str) -> None:
    """Raises AssertionError if `backend`, named as for `ternkit.load`, fails one of `cases()`."""
    require(case in CASES, f"no conformance case {case!r}")
    CASES[case](lambda threads: open_backend(backend, threads))
