"""What ops declare of themselves, and what becomes of one that a backend lacks."""

from dataclasses import dataclass, fields
from typing import get_args

import numpy as np
import pytest

import random_programs
from support import BACKENDS
from ternkit import TernkitError
from ternkit._plugins.backends import open_backend
from ternkit._program import reference
from ternkit._program.backend import compile_on
from ternkit.plugin import Builder, ReferenceBackend, ops


@dataclass(frozen=True, eq=False)
class Square(ops.Op):
    """As a plugin would write one."""

    x: ops.Buffer


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_unknown_op_is_refused_by_name(backend):
    b = Builder({})
    program = b.finish(b.emit(Square, 4, b.input(4)))
    assert program.ops[0].reads == b.inputs
    with pytest.raises(TernkitError, match=f"backend {backend}.* lacks the op Square"):
        compile_on(open_backend(backend), program)


# It runs the models that have these ops, and does not train them.
NOT_ON_VULKAN = {"ScreenedMatMul"}  # its head reads all four bits


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_bundled_backends_list_every_op(backend):
    declared = {kind for kind in vars(ops).values() if isinstance(kind, type) and ops.Op in kind.__bases__}
    lacking = {kind.__name__ for kind in declared ^ open_backend(backend).ops}
    assert lacking == (NOT_ON_VULKAN if backend == "vulkan" else set())


@pytest.mark.parametrize("kind", sorted(ReferenceBackend.ops, key=str), ids=lambda kind: kind.__name__)
def test_every_buffer_and_name_is_declared(kind):
    def holding(wanted):
        return [field.name for field in fields(kind)[1:] if wanted in (field.type, *get_args(field.type))]

    assert kind._reads == holding(ops.Buffer)
    assert sorted(kind._weights + kind._writes) == sorted(holding(str))


def test_an_op_changes_only_the_weights_that_it_declares(monkeypatch):
    """Every declaration must also be needed: each op that has one is seen to change something."""
    writers = set()

    def watched(rule):
        def run(op, context):
            before = {name: np.copy(context.weights[name].data) for name in op.weights_read + op.weights_written}
            result = rule(op, context)
            changed = {name for name, old in before.items() if old.tobytes() != context.weights[name].data.tobytes()}
            assert changed <= set(op.weights_written)
            writers.update([type(op)] if changed else [])
            return result

        return run

    monkeypatch.setattr(reference, "RULES", {kind: watched(rule) for kind, rule in reference.RULES.items()})
    for seed in range(6 * len(random_programs.TRIALS)):
        random_programs.check(seed, "cpu")
    assert writers == {kind for kind in ReferenceBackend.ops if kind._writes}
