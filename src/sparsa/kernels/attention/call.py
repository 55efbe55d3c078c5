"""One attention call as autograd and `torch.library` see it: flat tensors, and settings that hold none."""

from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    """The tensors of a call. The first `DIFFERENTIABLE` may need gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # as `Bias.values`
    alibi_slopes: Tensor | None = None  # as in `Scoring`
    sinks: Tensor | None = None  # as in `Scoring`
    table: Tensor | None = None  # every relative term's rows, one after another: (H | 1, rows, D), typed like lse
    q_coords: Tensor | None = None  # int64 (B | 1, terms, Lq), with `NO_COORDINATE` for a token that is not valid
    k_coords: Tensor | None = None
    seed: Tensor | None = None


DIFFERENTIABLE = 7
NO_COORDINATE = -(2**63)


class Settings(NamedTuple):
    """The rest of a call; see `Scoring` and `Problem`."""

    mask_lead: tuple[int, int]
    bias_lead: tuple[int, int]
    relative_bounds: tuple[int, ...]  # each term's lo and hi
    scale: float | None  # None is 1 / sqrt(D), left unevaluated so that a symbolic D stays symbolic
    softcap: float | None
    activation: str
    out_scale: float
    dropout_p: float
    backend: str | None
