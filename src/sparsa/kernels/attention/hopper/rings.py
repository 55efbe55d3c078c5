"""What passes between a Gluon kernel's loading warp and its computing groups: rings of tiles, and notes on items."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.walk import Item, item_of, ticket_count
from sparsa.kernels.common.gluon import builtin, make_barriers, sync_group

# More items than the loader can be ahead of the last that a group still has to store.
NOTED_ITEMS = gl.constexpr(4)
# The loader draws its next item this many tiles early: soon enough to hide the latency, late enough to balance.
DRAW_AHEAD = gl.constexpr(3)


class Ring(NamedTuple):
    """Two barriers for each slot of a ring: the loader signals `filled`, and every group signals `free`."""

    filled: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def make_ring(DEPTH: gl.constexpr, GROUPS: gl.constexpr) -> Ring:
    return Ring(make_barriers(DEPTH, 1), make_barriers(DEPTH, GROUPS))


@gluon.jit
def _turn(ring: Ring, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    DEPTH: gl.constexpr = ring.filled.shape[0]
    count = step.to(gl.uint32)
    return (count % DEPTH).to(gl.int32), (count // DEPTH).to(gl.int32) & 1


@gluon.jit
def claim(ring: Ring, step: gl.tensor) -> gl.tensor:
    """The slot for the loader's `step`, once it is free."""
    slot, phase = _turn(ring, step)
    mbarrier.wait(ring.free.index(slot), phase ^ 1)
    return slot


@gluon.jit
def acquire(ring: Ring, step: gl.tensor, wanted: gl.tensor = True) -> gl.tensor:
    """The slot of a group's `step`, once it is filled."""
    slot, phase = _turn(ring, step)
    mbarrier.wait(ring.filled.index(slot), phase, pred=wanted)
    return slot


@gluon.jit
def release(ring: Ring, slot: gl.tensor, wanted: gl.tensor = True) -> None:
    mbarrier.arrive(ring.free.index(slot), pred=wanted)


@gluon.jit
def item_for(walk: Walk, ticket: gl.tensor, C: gl.constexpr) -> Item:
    """One with no tiles if the ticket is past the last."""
    tickets = ticket_count(walk)
    batch, head, entry, row, first, tiles, slot = item_of(walk, gl.minimum(ticket, tickets - 1), 64 * C.groups, C.width)
    return Item(batch, head, entry, row, first, gl.where(ticket < tickets, tiles, 0), slot)


@gluon.jit
def draw(walk: Walk, counter: gl.tensor, C: gl.constexpr) -> Item:
    """The next item that no program has taken. Each item leads to one draw, and the last draw resets `counter`."""
    drawn = gl.atomic_add(counter, 1, sem="relaxed")
    gl.store(counter, 0, drawn == ticket_count(walk) - 1)
    return item_for(walk, drawn + gl.num_programs(0), C)


@gluon.jit
def make_notes() -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [NOTED_ITEMS, 8], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_note(notes: gl.shared_memory_descriptor, number: gl.tensor, item: Item) -> None:
    fields = gl.arange(0, 8, gl.BlockedLayout([8], [32], [1], [0]))
    note = fields
    for field in gl.static_range(7):
        note = gl.where(fields == field, item[field], note)
    notes.index(number & (NOTED_ITEMS - 1)).store(note)
    sync_group()


@gluon.jit
def _field(note: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 8, note.type.layout) == FIELD, note, 0), 0)


@gluon.jit
def read_note(notes: gl.shared_memory_descriptor, number: gl.tensor) -> Item:
    note = notes.index(number & (NOTED_ITEMS - 1)).load(gl.BlockedLayout([8], [32], [4], [0]))
    return Item(
        _field(note, 0), _field(note, 1), _field(note, 2), _field(note, 3),
        _field(note, 4), _field(note, 5), _field(note, 6)
    )  # fmt: skip


@gluon.jit
def of_group(item: Item, GROUP: gl.constexpr, C: gl.constexpr) -> Item:
    """With its row counted in tiles of 64."""
    return Item(item.batch, item.head, item.entry, item.row * C.groups + GROUP, item.first, item.tiles, item.slot)


@builtin
def specialize(
    compute: Any,
    load: Any,
    operands: gl.tuple,
    sources: gl.tuple,
    F: Any,
    C: Any,
    _semantic: Any = None,
    _generator: Any = None,
) -> None:
    """Runs `compute(*operands, GROUP, F, C)` in each group, and `load(*sources, C)` in one more warp."""
    config = C.value
    partitions = [(compute, (*operands, gl.constexpr(group), F, C)) for group in range(config.groups)]
    # The first group gets the registers that the others leave.
    warps, registers = [4] * (config.groups - 1), [config.group_registers] * (config.groups - 1)
    gl.warp_specialize(
        [*partitions, (load, (*sources, C))],
        [*warps, 1],
        [*registers, config.loader_registers],
        _semantic=_semantic,
        _generator=_generator,
    )
