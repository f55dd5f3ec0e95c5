"""The ops that programs are made of. `ternkit._program.reference` defines what each computes.

An op reads buffers and writes one, `out`. A buffer holds a row of f32 for each token of the step or, after a Select,
for each token that needs a result. Ops refer to weights by name. Gradients and the optimiser's state are weights too,
and an op that changes weights has an `out` without columns.

A released op never gains a field or a meaning: a backend refuses an op that it lacks, but would miss those.
"""

from ternkit._program.ops.base import *  # noqa: F403
from ternkit._program.ops.inference import *  # noqa: F403
from ternkit._program.ops.training import *  # noqa: F403
