"""A convolution's or a pool's geometry, as the kernels read it."""

from ternkit.plugin import ops
from ternkit_cpu._native import ffi
from ternkit_cpu._weights import Held

SERIAL_BELOW = 1 << 15  # values of patches, under which col2im stays on one thread


def native_window(w: ops.Window) -> Held:
    return Held(ffi.new("tk_window *", [*w.image, w.kernel, w.stride, w.padding, *w.positions, SERIAL_BELOW]), ())
