"""A Triton launch with its arguments worked out in advance: addresses as numbers, and copy descriptors encoded.

This reaches inside Triton's launcher, which changes from release to release. Others launch in the ordinary way.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Bound = Callable[[], object]
Binder = Callable[[Sequence[Any]], Bound]

_RELEASES_RUN_ON_A_GPU = ("3.6.",)


def binder_of(compiled: Any, grid: tuple[int, ...], stream: int) -> Binder | None:
    """Turns a kernel's arguments into a launch that holds no tensor. None where that is not known to work."""
    import triton
    from triton.backends.nvidia import driver

    launcher = compiled.run
    if not triton.__version__.startswith(_RELEASES_RUN_ON_A_GPU) or type(launcher) is not driver.CudaLauncher:
        return None
    if launcher.global_scratch_size or launcher.profile_scratch_size or compiled.src.fn.launch_metadata is not None:
        return None
    native = launcher.launch
    if inspect.isfunction(native):  # the wrapper that encodes descriptors
        native = inspect.getclosurevars(native).nonlocals["launcher"]
    descriptors = getattr(compiled.metadata, "tensordesc_meta", None)
    encoded = driver.wrap_handle_tensordesc(lambda *flat: flat, compiled.src.signature, descriptors)
    settings = (
        *grid, stream, compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl, None, None,
        compiled.packed_metadata, compiled.launch_metadata(grid, stream),
        triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook,
    )  # fmt: skip
    return lambda arguments: functools.partial(native, *_with_addresses(encoded(*settings, *arguments)))


def _with_addresses(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [
            x.data_ptr() if isinstance(x, Tensor) else _with_addresses(x) if isinstance(x, tuple) else x
            for x in arguments
        ]
    )
