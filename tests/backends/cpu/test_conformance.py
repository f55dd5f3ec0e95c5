"""Every CPU kernel tier that this machine runs, against the reference."""

import pytest

from ternkit import conformance
from ternkit._plugins.backends import describe_backends

NATIVE = [row for row in describe_backends() if row["name"].startswith("cpu")]
KERNELS = [f"{row['name']}:{kernel}" for row in NATIVE for kernel in row.get("kernels", [])]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("case", conformance.cases(interface=3))
def test_conforms(case, backend):
    conformance.check(case, backend)
