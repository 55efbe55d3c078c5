"""The arguments of the attention operators."""

from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.attention.mask_source import MaskSource
from sparsa.pattern import Pattern
from sparsa.scores.mods.program import MOST_TENSORS, Score, ScoreFunction
from sparsa.support.support import Support

NO_COORDINATE = -(2**63)


class Call(NamedTuple):
    """Most fields are described in `Scoring` and `Problem`."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # as `Bias.values`
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    table: Tensor | None = None  # every relative term's rows, one after another: (H | 1, rows, D), typed like lse
    q_coords: Tensor | None = None  # int64 (B | 1, terms, Lq), with `NO_COORDINATE` for a token that is not valid
    k_coords: Tensor | None = None
    seed: Tensor | None = None
    mask: Support | MaskSource = MaskSource("none", [], [])
    bias_pattern: Pattern | None = None
    mask_lead: tuple[int, int] = (1, 1)
    bias_lead: tuple[int, int] = (1, 1)
    relative_bounds: tuple[int, ...] = ()  # each term's lo and hi
    scale: float | None = None  # None is 1 / sqrt(D), left unevaluated so that a symbolic D stays symbolic
    softcap: float | None = None
    activation: str = "softmax"
    out_scale: float = 1.0
    dropout_p: float = 0.0
    backend: str | None = None
    split_lse: bool = False  # Whether `lse` comes with its remainder, as `(2, B, H, Lq)`.


DIFFERENTIABLE = Call._fields[:7]


def _extended(name: str, **first: object) -> type:
    kind = NamedTuple(name, [*first.items(), *Call.__annotations__.items()])  # type: ignore[misc]
    kind.__new__.__defaults__ = Call.__new__.__defaults__
    return kind


# `out` has a last stride of 1.
IntoCall = _extended("IntoCall", out=Tensor)
# `needed` has a bool for each of `DIFFERENTIABLE`.
_RESULTS = {"out": Tensor, "lse": Tensor, "grad_out": Tensor, "grad_lse": Tensor | None, "needed": list}
BackwardCall = _extended("BackwardCall", **_RESULTS)

# A call with a score function has operators of its own, so that the others pay nothing for its fields.
CAPTURED = tuple(f"captured_{slot}" for slot in range(MOST_TENSORS))
_SCORE = {"score": Score, **dict.fromkeys(CAPTURED, Tensor | None)}
ScoredCall = _extended("ScoredCall", **_SCORE)
# `needed` goes on with a bool for each of `CAPTURED`.
ScoredBackwardCall = _extended("ScoredBackwardCall", **_RESULTS, **_SCORE)

# The fields of `Cache`.
_CACHE = {"kv_lengths": Tensor, "page_table": Tensor | None, "is_whole": bool}
CachedCall = _extended("CachedCall", **_CACHE)
ScoredCachedCall = _extended("ScoredCachedCall", **_SCORE, **_CACHE)


def scored(function: ScoreFunction, call: Any) -> Any:
    """For a `Call` or a `CachedCall`."""
    program, numbers, tables, _ = function
    unused = (None,) * (MOST_TENSORS - len(tables))
    kind: Any = ScoredCall if type(call) is Call else ScoredCachedCall
    return tuple.__new__(kind, (Score(program, numbers), *tables, *unused, *call))


def function_of(call: Any) -> ScoreFunction | None:
    if not hasattr(call, "score"):
        return None
    tables = [getattr(call, name) for name in CAPTURED]
    while tables and tables[-1] is None:
        tables.pop()
    return ScoreFunction(call.score.program, call.score.numbers, tuple(tables))
