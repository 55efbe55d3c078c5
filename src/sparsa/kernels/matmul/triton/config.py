"""Which GPU route serves a product, and with what tiles. The figures were measured on an H100."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparsa.kernels.common.dtypes import has_half_dots
from sparsa.kernels.matmul import dense_route
from sparsa.kernels.matmul.problem import Product
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import uses_tf32
from sparsa.runtime.symbols import fixed, larger, smaller

# The density above which a large dense product wins, by block size.
_BREAK_EVEN_HALF = {1: 0.01, 2: 0.015, 4: 0.025, 8: 0.05, 16: 0.11, 32: 0.3, 64: 0.7, 128: 0.85}
_BREAK_EVEN_FLOAT = {1: 0.14, 2: 0.14, 4: 0.2, 8: 0.3, 16: 0.45, 32: 0.55, 64: 0.6, 128: 0.6}
# A linear layer's tokens arrive as columns, which the portable kernels read more slowly.
_BREAK_EVEN_HALF_COLUMNS = _BREAK_EVEN_HALF | {1: 0.0065, 2: 0.002, 4: 0.002, 8: 0.015}
_BREAK_EVEN_FLOAT_COLUMNS = {1: 0.14, 2: 0.06, 4: 0.06, 8: 0.13, 16: 0.14, 32: 0.14, 64: 0.25, 128: 0.27}
# Expanding the sparse operand costs as much as multiplying its dense form by this many more columns.
_EXPANSION_COLUMNS_HALF, _EXPANSION_COLUMNS_FLOAT = 600, 80
_MANY_COLUMNS = 256
# Roughly how many programs keep a large GPU busy.
_PROGRAMS = 512
# Rows this dense name the same columns at about the same time, so one large program finds them in its L1 cache.
_SHARED_COLUMNS_DENSITY, _LARGE_WORK = 0.04, 1 << 22


@dataclass(frozen=True)
class Config:
    """Launch choices of the portable kernels."""

    rows: int  # Rows of a tile: within a block, or for block size 1, segments side by side.
    features: int  # Dense columns of a tile.
    inner: int  # Sparse columns taken per step.
    limit: int  # Rows with more entries are split.
    warps: int = 4
    stages: int = 3  # Steps in flight.
    registers: int | None = None  # Per thread. With a higher limit, ptxas keeps more loads in flight.
    band: int = 1  # Feature tiles that run together.
    swap: bool = False  # Compute the transposed tile, whose longer side suits the tensor cores.
    repack: bool = False  # First copy the dense operand so that its rows are contiguous.


def prefers_dense(product: Product) -> bool:
    """Whether expanding the sparse operand and calling the dense library is the quicker route."""
    structure, dense = product.structure, product.dense
    tensor_cores = dense.element_size() == 2 or uses_tf32(dense.dtype, dense.device)
    if dense.stride(-1) != 1 and dense.shape[-1] >= _MANY_COLUMNS:
        break_even = (_BREAK_EVEN_HALF_COLUMNS if tensor_cores else _BREAK_EVEN_FLOAT_COLUMNS)[structure.block_size]
    else:
        break_even = (_BREAK_EVEN_HALF if tensor_cores else _BREAK_EVEN_FLOAT)[structure.block_size]
    expansion = _EXPANSION_COLUMNS_HALF if tensor_cores else _EXPANSION_COLUMNS_FLOAT
    return dense_route.pays(product, break_even, expansion)


def choose_config(product: Product) -> Config:
    return choose_row_config(product) if product.structure.block_size == 1 else _choose_block_config(product)


def choose_row_config(product: Product, maximum: bool = False) -> Config:
    structure, dense = product.structure, product.dense
    batch, _, _, features = dense.shape
    vector = 16 // dense.element_size()
    lines = 2 if vector <= 2 else 1  # of the cache, for each dense row: few, so that more rows stay in L2
    width = fixed(smaller(_power_of_two(features), 8 * lines * vector))
    threads_per_row = max(1, width // vector)
    offset_count, tiles = structure.stacked_rows + 1, batch * ceil_div(features, width)
    long_rows = structure.nnz > 16 * offset_count
    inner = 1 if maximum or threads_per_row >= 8 else (32 if long_rows else 8) // threads_per_row
    work = structure.nnz * tiles * threads_per_row // 32
    limit = larger(64 * inner, _power_of_two(work // (32 * _PROGRAMS)))
    rows = max(1, 128 // (threads_per_row * inner))
    if offset_count * tiles >= rows * _PROGRAMS:  # Ordinary rows need no splitting.
        limit = larger(limit, _power_of_two(2 * structure.nnz // offset_count))
    repack = features > 1 and dense.stride(-1) != 1
    if structure.density > _SHARED_COLUMNS_DENSITY and features >= 16 * vector and work > _LARGE_WORK and not maximum:
        return Config(64, 16 * vector, 1, limit, warps=32, stages=4, registers=64, repack=repack)
    return Config(rows, width, inner, limit, stages=4, registers=64, repack=repack)


def _choose_block_config(product: Product) -> Config:
    structure, dense = product.structure, product.dense
    size, (batch, _, _, features) = fixed(structure.block_size), dense.shape
    half = has_half_dots(dense.dtype, dense.device)
    width = fixed(smaller(larger(16, _power_of_two(features)), 128 if half or size <= 16 else 64))
    tiles = batch * ceil_div(features, width)
    rows, inner = min(size, 128 if half else 64), 64 if half and size not in (8, 16) else 32
    if width <= 32:  # Bound by reading the values: many small programs, each with much in flight.
        rows, inner = min(size, 32), 256 if half else 64
    limit = larger(2048 // size, _power_of_two(structure.nnz * tiles * (size // rows) // _PROGRAMS))
    return Config(rows, width, inner, limit, stages=4 if width == 64 else 3, band=8, swap=half and rows < 64 <= width)


def with_smaller_tiles(config: Config) -> Iterator[Config]:
    """The configuration, then those to step down to on a card with less shared memory."""
    yield config
    for name in ("inner", "features", "rows"):
        while getattr(config, name) > 16:
            yield (config := replace(config, **{name: getattr(config, name) // 2}))


def alternatives(product: Product) -> list[Config]:
    """What the tuner tries besides the rule's configuration."""
    rule, features = choose_config(product), _power_of_two(product.dense.shape[-1])
    found = [replace(rule, limit=4 * rule.limit), replace(rule, limit=max(1, rule.limit // 4))]
    if product.structure.block_size == 1:
        found += [replace(rule, stages=2, registers=32), replace(rule, stages=8, registers=96)]
        if rule.inner == 1:
            found += [
                replace(rule, features=rule.features * n, rows=max(1, rule.rows // n))
                for n in (2, 4)
                if rule.features * n <= features
            ]
        return found
    found += [
        replace(rule, stages=2),
        replace(rule, inner=max(16, rule.inner // 2)),
        replace(rule, warps=8),
        replace(rule, warps=2),
    ]
    return found + [
        replace(rule, features=width) for width in (rule.features // 2, rule.features * 2) if 16 <= width <= features
    ]


def _power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << larger(0, count - 1).bit_length()
