"""FlexAttention's block masks as sparsa's masks, converted once for as long as they mean the same."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.overrides import TorchFunctionMode

from sparsa.masks import Mask, from_flex, from_function
from sparsa.masks.function import MaskFunction
from sparsa.runtime.torch_private.subclass import in_fake_mode
from sparsa.runtime.torch_private.versions import versions
from sparsa.scores.expression import BOTH
from sparsa.scores.mods.tracer import ScoreTrace
from sparsa.scores.values import Value, replaced

_LISTS = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"


def _is_traced() -> bool:
    return torch.compiler.is_dynamo_compiling() or in_fake_mode()


class _Reading(ScoreTrace):
    """Follows a mask function only to see what it reads. All its indices count as joint, so nothing is computed."""

    def __init__(self, shape: Sequence[int], device: torch.device, scalars: list[Tensor]) -> None:
        super().__init__((1, 1, *shape)[-4:], torch.float32, device)
        self._scalars = scalars
        for index in self.indices:
            index.side, index.recipe = BOTH, None

    def wrapped(self, tensor: Tensor) -> Value:
        self._scalars.append(tensor)
        return super().wrapped(tensor)


class _Watching(TorchFunctionMode):
    """Notes the calls and the tensors of a function that `_Reading` cannot follow, as it runs for one entry."""

    def __init__(self) -> None:
        self.calls: list[Any] = []
        self.tensors: list[Tensor] = []
        self._made: dict[int, Tensor] = {}

    def follow(self, mask_mod: Any, *indices: Tensor) -> Tensor:
        replaced(indices, self._note_made)
        with self:
            return mask_mod(*indices)

    def _note_made(self, x: Tensor) -> None:
        self._made[id(x)] = x

    def _note_read(self, x: Tensor) -> None:
        if id(x) not in self._made:
            self.tensors.append(x)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(repr((func.__name__, replaced((args, kwargs), self._note_read))))
        result = func(*args, **kwargs or {})
        replaced(result, self._note_made)
        return result


class _State(NamedTuple):
    key: Any  # It changes when a number or a tensor that the mask reads does.
    tensors: list[Tensor]  # kept for their addresses
    reads_tensors: bool
    operations: frozenset[str]


def _state(mask_mod: Any, shape: Sequence[int], device: torch.device, lists: list[Tensor]) -> _State:
    scalars: list[Tensor] = []
    form: Any
    try:
        function = _Reading(shape, device, scalars).run(lambda _, *indices: mask_mod(*indices))
        form, tensors, operations = function[:2], list(function.tables), function.program.operations
    except Exception:
        watching = _Watching()
        with contextlib.suppress(Exception):  # Building the mask reports what is wrong with the function.
            torch.vmap(watching.follow, (None, 0, 0, 0, 0))(
                mask_mod, *torch.zeros(4, 1, dtype=torch.int64, device=device)
            )
        form, tensors, operations = (mask_mod, watching.calls), watching.tensors, frozenset()
    if any(x.is_inference() for x in tensors):  # They count no writes.
        return _State(object(), [], True, operations)
    reads_tensors, tensors = bool(tensors or scalars), tensors + lists
    writes = versions(x for x in tensors if not x.is_inference())
    key = form, writes, [(x.data_ptr(), x.shape, x.stride()) for x in tensors]
    return _State(key, tensors, reads_tensors, operations)


def _warn_if_shared(state: _State, shape: Sequence[int], counts: Sequence[int]) -> None:
    for index, size, count in zip("bh", (1, 1, *shape)[-4:], counts, strict=False):
        if index in state.operations and size == 1 != count:
            warnings.warn(
                f"sparsa: mask_mod reads {index}, but gets only 0 for it, as block_mask has shape {tuple(shape)}; "
                f"build it with {index.upper()}={count}",
                stacklevel=5,
            )


class DescribedBlockMask(flex.BlockMask):
    """PyTorch builds the lists of blocks, from every entry, when one is first read."""

    def __init__(self, mask_mod: MaskFunction, shape: tuple[int, ...], device: Any, size: Any, *more: Any) -> None:
        self.mask_mod, self.seq_lengths = mask_mod, (shape[2], shape[3])
        self.BLOCK_SIZE = (size, size) if isinstance(size, int) else size
        self._original, self._more, self._shape = mask_mod, more, shape
        self._mask = from_function(mask_mod, shape, device=device)
        self._read = None if _is_traced() else _state(mask_mod, shape, self._mask.device, [])
        self._reads_tensors = self._read is not None and self._read.reads_tensors

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._shape[:2], *self.seq_lengths

    def _is_unchanged(self) -> bool:
        return self.mask_mod is self._original and self.shape == self._shape

    @classmethod
    def from_kv_blocks(cls, *args: Any, **kwargs: Any) -> Any:
        return flex.BlockMask.from_kv_blocks(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "kv_indices" in self.__dict__:
            raise AttributeError(name)
        (more, options), where = self._more, (self._mask.device, self.BLOCK_SIZE)
        listed = flex.create_block_mask(self._original, *self._shape, *where, False, *more, **options)  # type: ignore[call-arg, arg-type]
        self.__dict__ = vars(listed) | self.__dict__
        return getattr(self, name)


def mask_of(block_mask: Any, q_len: int, kv_len: int, counts: Sequence[int] = ()) -> Mask:
    """`counts` are the numbers of items and heads that it will serve."""
    if not isinstance(block_mask, flex.BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    if block_mask.seq_lengths[0] != q_len or block_mask.seq_lengths[1] != kv_len:
        raise ValueError(f"block_mask has shape {block_mask.shape}, but there are {q_len} queries and {kv_len} keys")
    if isinstance(block_mask, DescribedBlockMask) and block_mask._is_unchanged():
        if not _is_traced():
            return _described(block_mask, counts)
        if block_mask._reads_tensors:  # A graph cannot tell whether they have changed.
            return from_function(block_mask.mask_mod, block_mask.shape, device=block_mask._mask.device)
        return block_mask._mask
    return _in_graph(block_mask) if _is_traced() else _listed(block_mask, counts)


def _described(block_mask: DescribedBlockMask, counts: Sequence[int]) -> Mask:
    mask = block_mask._mask
    state = _state(block_mask.mask_mod, block_mask.shape, mask.device, [])
    _warn_if_shared(state, block_mask.shape, counts)
    if block_mask._read is not None and state.key != block_mask._read.key:
        block_mask._mask = from_function(block_mask.mask_mod, mask.shape, device=mask.device)
    block_mask._read = state
    return block_mask._mask


def _listed(block_mask: Any, counts: Sequence[int]) -> Mask:
    lists = [x for name in _LISTS if (x := getattr(block_mask, name)) is not None]
    state = _state(block_mask.mask_mod, block_mask.shape, lists[0].device, lists)
    _warn_if_shared(state, block_mask.shape, counts)
    known = vars(block_mask).get("_sparsa")
    if known is None or known[0].key != state.key or known[1] != block_mask.shape:
        known = block_mask._sparsa = state, block_mask.shape, from_flex(block_mask)
    return known[2]


def _in_graph(block_mask: Any) -> Mask:
    """A graph cannot wait to read the lists, so they become tables that a function looks up."""
    (height, width), mask_mod = block_mask.BLOCK_SIZE, block_mask.mask_mod
    columns = max(math.ceil(block_mask.seq_lengths[1] / width), block_mask.kv_indices.shape[-1])

    def table(counts: Tensor, indices: Tensor) -> Tensor:
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        blocks = is_listed.new_zeros(*counts.shape, columns + 1)
        blocks = blocks.scatter(-1, torch.where(is_listed, indices, columns).long(), True)
        return blocks[(None,) * (4 - blocks.dim())]

    partial = table(block_mask.kv_num_blocks, block_mask.kv_indices)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None:
        full = table(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)

    def kept(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return full[b, h, i // height, j // width] | (partial[b, h, i // height, j // width] & mask_mod(b, h, i, j))

    return from_function(kept, block_mask.shape, device=partial.device)
