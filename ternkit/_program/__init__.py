"""Programs: the ops, the builder that layers emit them into, and what a backend must do to run them."""

from ternkit._program.backend import Backend, CacheMemory, CacheShape, Cost, Executable, compile_on
from ternkit._program.builder import Builder
from ternkit._program.ops import Buffer, Op
from ternkit._program.program import Program, Step, with_buffers, with_weights
from ternkit._program.reference import ReferenceBackend
