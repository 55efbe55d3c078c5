"""What a plan may depend on besides its arguments. A planner that asks for a setting makes it a condition."""

import functools
from typing import NamedTuple

import torch

from sparsa.runtime.plan import observed


class Card(NamedTuple):
    vendor: str  # "cuda" or "hip"; "interpreter" where Triton's kernels run on a CPU
    capability: int  # 90 for sm_90, and 0 for other vendors
    processors: int
    shared_bytes: int  # the most that one program can have
    warp_size: int = 32


# A few processors: enough for small problems to have their rows cut.
_CARDS = {torch.device("cpu"): Card("interpreter", 0, 8, 2**31)}


def card_of(device: torch.device) -> Card:
    if device not in _CARDS:
        found, is_nvidia = torch.cuda.get_device_properties(device), torch.version.hip is None
        _CARDS[device] = Card(
            "cuda" if is_nvidia else "hip",
            (10 * found.major + found.minor) * is_nvidia,
            found.multi_processor_count,
            getattr(found, "shared_memory_per_block_optin" if is_nvidia else "shared_memory_per_block"),
            getattr(found, "warp_size"),  # noqa: B009  (the stubs lack it)
        )
    return _CARDS[device]


def is_hopper(device: torch.device) -> bool:
    return device.type in ("cuda", "cpu") and card_of(device).capability == 90


@observed
def is_capturing() -> bool:
    """Whether a CUDA graph records the current stream, so that nothing may wait for the GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


is_deterministic = observed(torch.are_deterministic_algorithms_enabled)
thread_count = observed(torch.get_num_threads)
_float32_precision = observed(functools.partial(getattr, torch.backends.cuda.matmul, "fp32_precision"))


def uses_tf32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the user allows TF32 for products of this dtype, and the card has it."""
    return dtype is torch.float32 and card_of(device).capability >= 80 and _float32_precision() == "tf32"
