"""Triton functions that every product kernel shares: placing a tile, and finishing it."""

import triton
import triton.language as tl


@triton.jit
def place_tile(index: tl.tensor, row_tiles: tl.tensor, feature_tiles: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """The batch entry, row tile and feature tile of a work item.

    Items walk down the rows within a band of feature tiles, so those in flight share both operands through L2.
    """
    batch, within = index // (row_tiles * feature_tiles), index % (row_tiles * feature_tiles)
    first = within // row_tiles // BAND * BAND
    width = tl.minimum(feature_tiles - first, BAND)
    within -= first * row_tiles
    return batch, within // width, first + within % width


@triton.jit
def _normal_cdf(signed: tl.tensor) -> tl.tensor:
    """The chance that a standard normal is below the argument, in a third of `erf`'s instructions.

    A minimax fit of the tail's logarithm, which falls without end. It adds at most 2e-8 to GELU's error.
    """
    x = tl.abs(signed)
    power = -2.3087286535883322e-06 * x + 3.3182539482368156e-05
    power = power * x - 0.00015741736569907516
    power = power * x - 0.00020424947433639318
    power = power * x + 0.007147534284740686
    power = power * x - 0.05255073681473732
    power = power * x - 0.4591919183731079
    power = power * x - 1.151106834411621
    tail = tl.exp2(power * x - 1.0)
    return tl.where(signed < 0, tail, 1.0 - tail)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == 1:
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == 2:
        x *= _normal_cdf(x)
    elif ACTIVATION == 3:
        x = x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == 4:
        x = x / (1.0 + tl.exp(-x))
    return x


@triton.jit
def through_activation(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of the activation's input `x`, given that of its result."""
    if ACTIVATION == 1:
        grad = tl.where(x <= 0, 0.0, grad)
    elif ACTIVATION == 2:
        grad *= _normal_cdf(x) + x * tl.exp2(-0.7213475204444817 * x * x - 1.3257480647361595)
    elif ACTIVATION == 3:
        share = 1.0 / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
        grad *= share + x * share * (1.0 - share) * (1.5957691216057308 + 0.21406444881780076 * x * x)
    elif ACTIVATION == 4:
        share = 1.0 / (1.0 + tl.exp(-x))
        grad *= share + x * share * (1.0 - share)
    return grad


@triton.jit
def store_finished(
    sums: tl.tensor, out: tl.tensor, bias: tl.tensor, residual: tl.tensor, offsets: tl.tensor, rows: tl.tensor,
    inside: tl.tensor, ACTIVATION: tl.constexpr, height: tl.tensor,
) -> None:  # fmt: skip
    """Apply the epilogue to a tile of sums and store it. `rows` broadcasts against the tile."""
    if bias is not None:
        sums += tl.load(bias + rows, mask=rows < height).to(tl.float32)
    sums = activate(sums, ACTIVATION)
    if residual is not None:
        sums += tl.load(residual + offsets, mask=inside).to(tl.float32)
    tl.store(out + offsets, sums.to(out.dtype.element_ty), mask=inside)


@triton.jit
def keep_greater(best: tl.tensor, winners: tl.tensor, terms: tl.tensor, entries: tl.tensor) -> tl.tuple:
    """The running maximum and the entry that gave it. NaN beats numbers, and an entry of -1 takes no part."""
    beats = (terms > best) | ((terms != terms) & (best == best)) | (winners < 0)
    beats &= entries >= 0
    return tl.where(beats, terms, best), tl.where(beats, entries, winners)
