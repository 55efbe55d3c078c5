"""Pointwise operations: PyTorch's own function, applied to the stored entries."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import increment_version

from sparsa.functional.alignment import Aligned, Join, align
from sparsa.masks import Mask
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.interception import may_need_gradient
from sparsa.tensor import SparseTensor, entries, wrap
from sparsa.tensor.interop import as_ours
from sparsa.tensor.tracing import note_write

__all__: list[str] = []


class Rule(NamedTuple):
    """How an operation treats patterns and absent entries."""

    join: Join = Join.EQUAL
    deciding: slice = slice(None)  # The operands whose patterns give the result's.
    keeps_zero: bool = False  # Of one operand, and +0 where that is +0, whatever its options are.


def _rules(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES = {
    **_rules(
        "abs absolute positive sign sgn sqrt square sin sinh asin asinh tan tanh atan atanh erf erfinv expm1 log1p "
        "ceil floor trunc frac nan_to_num isnan isinf isposinf isneginf conj conj_physical resolve_conj real imag "
        "relu relu6 gelu silu mish selu hardswish hardshrink softsign tanhshrink dropout zero",
        Rule(keeps_zero=True),
    ),
    **_rules(
        "exp exp2 log log2 log10 logit rsqrt reciprocal cos cosh acos acosh erfc lgamma digamma angle isfinite sigmoid "
        "logsigmoid hardsigmoid hardtanh softplus threshold fill normal uniform bernoulli div divide true_divide "
        "floor_divide remainder fmod pow atan2 hypot copysign xlogy logaddexp lerp addcmul addcdiv neg negative "
        "signbit round leaky_relu elu celu softshrink",
        Rule(),
    ),
    **_rules(
        "add sub subtract rsub logical_or logical_xor bitwise_or bitwise_xor maximum minimum fmax fmin clamp clip "
        "clamp_min clamp_max eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose",
        Rule(Join.UNION),
    ),
    **_rules("mul multiply logical_and bitwise_and", Rule(Join.INTERSECTION)),
    "masked_fill": Rule(deciding=slice(1)),
    "where": Rule(Join.UNION, deciding=slice(1, 3)),
}
_OPERATORS = {
    "add": "add radd iadd",
    "sub": "sub rsub isub",
    "mul": "mul rmul imul",
    "div": "truediv rtruediv itruediv div rdiv idiv",
    "floor_divide": "floordiv rfloordiv ifloordiv",
    "remainder": "mod rmod imod",
    "pow": "pow rpow ipow",
    "bitwise_and": "and rand iand",
    "bitwise_or": "or ror ior",
    "bitwise_xor": "xor rxor ixor",
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")},
}
_SUMS = ("add", "sub", "subtract", "rsub")
_PRODUCTS = ("mul", "multiply")
_SELECTIONS = ("where", "masked_fill", "fill")
_KEYWORD_OPERANDS = ("condition", "input", "self", "other", "exponent", "tensor1", "tensor2", "end", "weight")
# The result is 0 wherever all the operands of one group are 0. If those are sparse, a dense operand loses nothing.
_ABSORBING: dict[str, list[tuple[int, ...]]] = {
    **{name: [(0,), (1,)] for name in (*_PRODUCTS, "logical_and", "bitwise_and")},
    **{name: [(0,)] for name in ("div", "divide", "true_divide", "floor_divide", "remainder", "fmod")},
    **{name: [(0,)] for name in ("pow", "xlogy", "copysign", "masked_fill")},
    "addcmul": [(0, 1), (0, 2)],
    "addcdiv": [(0, 1)],
    "lerp": [(0, 1), (0, 2)],
}


def _is_full_size(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, SparseTensor) and x.dim() > 1 and 1 not in x.shape[-2:]


def _check_dense_operands(name: str, operands: list[Any]) -> None:
    """A full-size dense operand is read on the pattern alone, which its user may not expect."""
    if name == "where":  # A condition only selects, and `where(s, d, 0)` is 0 outside the pattern.
        operands = [] if isinstance(operands[-1], int | float) and operands[-1] == 0 else operands[1:]
    for x in filter(_is_full_size, operands):
        found = f"{name} of a sparse tensor s and a full-size dense tensor d of shape {tuple(x.shape)}"
        if name in _SUMS:
            raise ValueError(
                f"{found} is ambiguous: "
                "write s.to_dense() + d for a dense result, or s + s.pattern.sample(d) to keep the pattern"
            )
        sparse = {at for at, operand in enumerate(operands) if isinstance(operand, SparseTensor)}
        if not isinstance(x, Mask) and not any(map(sparse.issuperset, _ABSORBING.get(name, ()))):
            warnings.warn(
                f"sparsa: {found} ignores d where s has no entry. Write s.to_dense() in place of s for a dense result, "
                "or s.pattern.sample(d) in place of d to keep the pattern",
                stacklevel=6,
            )
            return


def _is_plain_scaling(name: str, operands: list[Any]) -> bool:
    """Whether absent entries and their gradients stay 0 by themselves."""
    factor = operands[1] if name in _PRODUCTS and len(operands) == 2 else None
    # A negative factor would leave -0, and a larger one may be infinite in the values' type.
    return isinstance(factor, int | float) and 0 < factor <= torch.finfo(torch.float16).max


def _shield_gradients(operands: list[Any], aligned: Aligned) -> None:
    """A dense operand's gradient is a sum over blocks, which must leave out the 0/0 of their absent entries."""
    absent = entries.absent_entries(aligned.pattern)
    if absent is None:
        return
    values = next(plain for x, plain in zip(operands, aligned.operands, strict=True) if isinstance(x, SparseTensor))
    for at, x in enumerate(operands):
        if isinstance(x, Tensor) and not isinstance(x, SparseTensor) and may_need_gradient(x):
            plain = aligned.operands[at] if x.dim() else x.to(values.device, torch.result_type(values, x))
            aligned.operands[at] = torch.where(absent, 1, plain)


def _write(target: SparseTensor, result: Tensor) -> SparseTensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise TypeError(f"a result of {result.dtype} cannot be written to a sparse tensor of {target.dtype}")
    target.copy_(result)
    return target


def _apply(
    name: str, function: Callable[..., Any], in_place: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    rule, out = RULES[name], kwargs.pop("out", None)
    in_place = in_place or kwargs.get("inplace", False)
    keywords = (
        [key for key in _KEYWORD_OPERANDS if key in kwargs] + [key for key in kwargs if key not in _KEYWORD_OPERANDS]
        if kwargs
        else []
    )
    operands = [*args, *[kwargs[key] for key in keywords]]
    if not any(isinstance(x, SparseTensor) for x in operands) or (name == "where" and len(operands) == 1):
        return NotImplemented
    target = operands[0]
    if (in_place or name == "masked_fill") and not isinstance(target, SparseTensor):
        raise unsupported(f"{name} of a dense tensor in place" if in_place else "masked_fill of a dense tensor")
    operands = [as_ours(x) for x in operands]
    _check_dense_operands(name, operands)
    if in_place:
        note_write(target)
    # A compiled graph cannot give one of its inputs another pattern.
    join = Join.EQUAL if in_place and target._contents.is_input else rule.join
    scales = _is_plain_scaling(name, operands)
    aligned = align(name, operands, join, rule.deciding, clean_gradient=not scales)
    plain, pattern, transposed = aligned
    tracked = torch.is_grad_enabled() and any(isinstance(x, Tensor) and may_need_gradient(x) for x in plain)
    if tracked and name not in (*_SUMS, *_PRODUCTS, *_SELECTIONS):
        _shield_gradients(operands, aligned)
    direct = in_place and not tracked and plain[0] is target._contents.values
    if in_place and not direct:
        plain[0] = plain[0].clone()

    values = function(*plain[: len(args)], **dict(zip(keywords, plain[len(args) :], strict=True)))
    if values is NotImplemented:
        return values
    absent = None if rule.keeps_zero or scales else entries.absent_entries(pattern)
    if direct:
        if absent is not None:
            values.masked_fill_(absent, 0)
        increment_version(target)
        return target
    result = wrap(values if absent is None else values.masked_fill(absent, 0), pattern, transposed)
    if in_place or out is not None:
        return _write(target if in_place else out, result)
    return result


def _spellings(name: str) -> Iterator[tuple[Callable[..., Any], bool]]:
    """PyTorch's functions, methods and operators for an operation, and whether each works in place."""
    for owner in (torch, Tensor, F, torch.special):
        for suffix in ("", "_"):
            found = getattr(owner, name + suffix, None)
            if found is not None:
                yield found if callable(found) else found.__get__, bool(suffix)
    for short in _OPERATORS.get(name, "").split():
        if hasattr(Tensor, f"__{short}__"):
            yield getattr(Tensor, f"__{short}__"), short.startswith("i")


def _register(name: str, function: Callable[..., Any], in_place: bool) -> None:
    @implements(function)
    def handler(*args: Any, **kwargs: Any) -> Any:
        if function is Tensor.where:
            named = dict(zip(("input", "condition", "other"), args, strict=False)) | kwargs
            return _apply(name, torch.where, False, (named["condition"], named["input"], named["other"]), {})
        return _apply(name, function, in_place, args, kwargs)


for _name in RULES:
    for _function, _in_place in dict(_spellings(_name)).items():
        _register(_name, _function, _in_place)


def _register_initialiser(function: Callable[..., Any]) -> None:
    @implements(function)
    def handler(tensor: Tensor, **options: Any) -> Any:
        with torch.no_grad():
            return _apply("fill", function, True, (tensor,), options)


for _function in (torch.nn.init.normal_, torch.nn.init.uniform_, torch.nn.init.constant_):
    _register_initialiser(_function)


@implements(torch.nn.init.kaiming_uniform_)
def _kaiming_uniform(tensor: Tensor, a: float, mode: str, nonlinearity: Any, generator: Any = None) -> Any:
    fans = {"fan_in": tensor.shape[1:].numel(), "fan_out": tensor.shape[0] * tensor.shape[2:].numel()}
    if mode not in fans:
        raise ValueError(f"mode must be fan_in or fan_out, got {mode!r}")
    bound = torch.nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / max(1, fans[mode]))
    return torch.nn.init.uniform_(tensor, -bound, bound, generator)


@implements(Tensor.__invert__, torch.bitwise_not, Tensor.bitwise_not, torch.logical_not, Tensor.logical_not)
def _invert(input: Tensor, **kwargs: Any) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    raise NotImplementedError(
        "~ and logical_not are ambiguous for a sparse tensor s: write s == 0 to flip its stored entries, "
        "or ~s.to_dense() to flip them all"
    )
