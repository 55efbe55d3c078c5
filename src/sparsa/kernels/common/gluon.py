"""What every Gluon kernel needs, under names that do not change between Triton releases."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

builtin = gl._core.builtin  # for Python that runs while a kernel is compiled
sync_group = getattr(gl, "barrier", None) or gl.thread_barrier
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@builtin
def _add_tile(
    descriptor: tma.tensor_descriptor, coordinates: gl.tuple, tile: gl.shared_memory_descriptor, _semantic: Any = None
) -> None:
    """Triton 3.6 has the instruction, but no name for it in Gluon."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        gl._core.ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coordinates, tile.handle
    )


add_tile = getattr(tma, "async_atomic_add", _add_tile)


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Make none that go unused. Triton reuses their memory as scratch, which the hardware may then overwrite."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(barriers.index(number), count=ARRIVALS)
    return barriers


@gluon.jit
def _meet(INSTRUCTION: gl.constexpr, GROUP: gl.constexpr) -> None:
    """At a named barrier of two groups. Triton uses the lowest numbers for its partitions."""
    gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [gl.to_tensor(10 + GROUP)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def wait_for_turn(GROUP: gl.constexpr) -> None:
    _meet("bar.sync $1, 256;", GROUP)


@gluon.jit
def pass_turn(GROUP: gl.constexpr) -> None:
    _meet("bar.arrive $1, 256;", GROUP)
