"""The `repr` of a sparse tensor."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparsa.tensor.base import SparseTensor


def describe(sparse: SparseTensor) -> str:
    """The sizes, then the stored values, abridged as PyTorch abridges any tensor."""
    stored = sparse._contents.pattern
    facts = [f"shape={tuple(sparse.shape)}", f"nnz={stored.nnz}"]
    if stored.block_size > 1:
        facts.append(f"block_size={stored.block_size}")
    facts += [f"dtype={sparse.dtype}", f"device='{sparse.device}'"]
    if sparse.grad_fn is not None:
        facts.append(f"grad_fn=<{type(sparse.grad_fn).__name__}>")
    elif sparse.requires_grad:
        facts.append("requires_grad=True")
    head = f"{type(sparse).__name__}({', '.join(facts)}"
    if sparse.is_meta or not stored._has_data:
        return f"{head})"
    values = textwrap.indent(str(sparse.detach().values()), " " * len("  values="))
    return f"{head},\n  values={values.lstrip()})"
