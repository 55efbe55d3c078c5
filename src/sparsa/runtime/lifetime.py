"""Keeping tables alive for CUDA graphs, which record their addresses but hold no reference."""

import torch

_captured: dict[int, object] = {}


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_if_capturing(table: object) -> None:
    """A graph cannot tell us when it is freed, so a table read during a capture stays for the life of the process."""
    if not torch.compiler.is_dynamo_compiling() and is_capturing():
        _captured[id(table)] = table
