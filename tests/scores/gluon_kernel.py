"""A Gluon kernel that calls an emitted function. Gluon has no interpreter."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def value_in_gluon(result, inputs, VALUE: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    i, j = gl.arange(0, 16, gl.SliceLayout(1, layout))[:, None], gl.arange(0, 8, gl.SliceLayout(0, layout))[None, :]
    gl.store(result + i * 8 + j, VALUE(inputs, gl.program_id(0), i, j))
