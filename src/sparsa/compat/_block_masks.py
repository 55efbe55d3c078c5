"""FlexAttention's block masks as sparsa's masks, converted once for as long as they mean the same."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from sparsa.masks import Mask, from_flex, from_function
from sparsa.masks.function import MaskFunction
from sparsa.runtime.torch_private.subclass import in_fake_mode
from sparsa.runtime.torch_private.versions import versions
from sparsa.scores.expression import BOTH
from sparsa.scores.mods.tracer import ScoreTrace
from sparsa.scores.values import Value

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


class _State(NamedTuple):
    key: Any  # It changes when a number or a tensor that the mask reads does.
    tensors: list[Tensor]  # kept for their addresses
    reads_tensors: bool


def _state(mask_mod: Any, shape: Sequence[int], device: torch.device, lists: list[Tensor]) -> _State:
    scalars: list[Tensor] = []
    form: Any
    try:
        function = _Reading(shape, device, scalars).run(lambda _, *indices: mask_mod(*indices))
        form, tensors = function[:2], list(function.tables)
    except Exception:  # What it reads is unknown, and evaluating all its entries at every call would cost too much.
        form, tensors = mask_mod, []
    if any(x.is_inference() for x in tensors):  # They count no writes.
        return _State(object(), [], True)
    reads_tensors, tensors = bool(tensors or scalars), tensors + lists
    writes = versions(x for x in tensors if not x.is_inference())
    return _State((form, writes, [(x.data_ptr(), x.shape, x.stride()) for x in tensors]), tensors, reads_tensors)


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
        return self._shape

    @classmethod
    def from_kv_blocks(cls, *args: Any, **kwargs: Any) -> Any:
        return flex.BlockMask.from_kv_blocks(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "kv_indices" in self.__dict__:
            raise AttributeError(name)
        (more, options), where = self._more, (self._mask.device, self.BLOCK_SIZE)
        listed = flex.create_block_mask(self._original, *self.shape, *where, False, *more, **options)  # type: ignore[call-arg, arg-type]
        self.__dict__ = vars(listed) | self.__dict__
        return getattr(self, name)


def mask_of(block_mask: Any, q_len: int, kv_len: int) -> Mask:
    if not isinstance(block_mask, flex.BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    if block_mask.seq_lengths[0] != q_len or block_mask.seq_lengths[1] != kv_len:
        raise ValueError(f"block_mask has shape {block_mask.shape}, but there are {q_len} queries and {kv_len} keys")
    if isinstance(block_mask, DescribedBlockMask) and block_mask.mask_mod is block_mask._original:
        if not _is_traced():
            return _described(block_mask)
        if block_mask._reads_tensors:  # A graph cannot tell whether they have changed.
            return from_function(block_mask.mask_mod, block_mask.shape, device=block_mask._mask.device)
        return block_mask._mask
    return _in_graph(block_mask) if _is_traced() else _listed(block_mask)


def _described(block_mask: DescribedBlockMask) -> Mask:
    mask = block_mask._mask
    state = _state(block_mask.mask_mod, block_mask.shape, mask.device, [])
    if block_mask._read is not None and state.key != block_mask._read.key:
        block_mask._mask = from_function(block_mask.mask_mod, mask.shape, device=mask.device)
    block_mask._read = state
    return block_mask._mask


def _listed(block_mask: Any) -> Mask:
    lists = [x for name in _LISTS if (x := getattr(block_mask, name)) is not None]
    state = _state(block_mask.mask_mod, block_mask.shape, lists[0].device, lists)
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
