"""Attention and graph products over the ranks of a `torch.distributed` group."""

from sparsa.distributed._attention import attention
from sparsa.distributed._matmul import matmul
from sparsa.distributed._plan import Plan, plan

__all__ = ["Plan", "attention", "matmul", "plan"]
