"""The quick way to start a compiled Triton kernel on an NVIDIA card: `launcher.cpp`, which calls the driver itself.

It relies on no part of Triton's own launcher. A kernel whose PTX declares other parameters than are expected here
goes through Triton.
"""

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparsa.runtime.build import cpp
from sparsa.runtime.plan import Draft
from sparsa.runtime.specs import Spec

_DRIVER = ("cuLaunchKernel", "cuTensorMapEncodeTiled", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuDevicePrimaryCtxRetain")
_MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # CUtensorMapDataType
_PARAMETER = re.compile(r"\.param\s+(?:\.align \d+\s+)?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")
_SCRATCH_POINTERS = 2  # that Triton appends to every kernel's parameters
_MOST_DIMENSIONS = 5


class Descriptor(NamedTuple):
    """A kernel argument that TMA loads or stores tiles through. The last stride is 1, and the rest are aligned."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    layout: Any


class Parameter(NamedTuple):
    kind: str  # "q" for a pointer or an int64, "i" for an int32, "f" for a float32, or "map"
    value: Any


@functools.cache
def _launch_function() -> Callable[[bytes, bytes], int] | None:
    if not cpp.compiler_available():
        return None
    library, driver = cpp.load_library(Path(__file__).with_name("launcher.cpp")), ctypes.CDLL("libcuda.so.1")
    functions = [ctypes.cast(getattr(driver, name), ctypes.c_void_p) for name in _DRIVER]
    library.call("use_driver", (ctypes.c_void_p * len(functions))(*functions))
    return library.bind("launch", ctypes.c_char_p, ctypes.c_char_p)


def _fail(name: str, error: int) -> None:
    raise RuntimeError(f"the CUDA driver refused to launch {name}, with error {error}")


def understands(compiled: Any, parameters: Sequence[Parameter]) -> bool:
    """Whether the kernel takes just these parameters, and needs nothing more than a plain launch."""
    meta = compiled.metadata
    if meta.target.backend != "cuda" or meta.num_ctas != 1 or meta.launch_pdl or meta.launch_cooperative_grid:
        return False
    declarations = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(declarations)]
    sizes = [128 if kind == "map" else struct.calcsize(kind) for kind, _ in parameters]
    return declared == sizes + [8] * _SCRATCH_POINTERS and not (meta.global_scratch_size or meta.profile_scratch_size)


def launch_code(draft: Draft, compiled: Any, programs: int, parameters: Sequence[Parameter]) -> str | None:
    """The line of a plan that launches the kernel, or None if Triton has to."""
    if not understands(compiled, parameters) or (launch := _launch_function()) is None:
        return None
    assert draft.device is not None
    maps = [(place, value) for place, (kind, value) in enumerate(parameters) if kind == "map"]
    words: list[Any] = [
        compiled.function,
        draft.device.index or 0,
        "stream",
        programs,
        32 * compiled.metadata.num_warps,
    ]
    words += [compiled.metadata.shared, len(parameters) + _SCRATCH_POINTERS, len(maps)]
    words += [0 if one.kind == "map" else one if one.kind == "f" else one.value for one in parameters]
    words += [0] * _SCRATCH_POINTERS
    for (place, (base, shape, strides, *_)), meta in zip(maps, compiled.metadata.tensordesc_meta or (), strict=True):
        words += [place, base, _MAP_TYPES[base.dtype], len(shape), meta["swizzle"]]
        for numbers in (shape, [stride * base.element_size() for stride in strides], meta["block_size"]):
            words += [*reversed(numbers), *[0] * (_MOST_DIMENSIONS - len(numbers))]

    values: dict[tuple[str, str], int] = {}
    constants, patches = [0] * len(words), []
    for place, word in enumerate(words):
        form, word = ("f4x", word.value) if isinstance(word, Parameter) else ("q", word)
        code = word if isinstance(word, str) else draft.address(word) if isinstance(word, Spec) else draft.spell(word)
        if form == "q" and code.lstrip("-").isdigit():
            constants[place] = int(code)
        else:
            patches += [place, values.setdefault((form, code), len(values))]
    recipe = struct.pack(f"{2 + len(words) + len(patches)}q", len(words), len(patches) // 2, *constants, *patches)
    pack = draft.constant(struct.Struct("".join(form for form, _ in values)).pack)
    call = f"{draft.constant(launch)}({draft.constant(recipe)}, {pack}({', '.join(code for _, code in values)}))"
    return f"if error := {call}: {draft.constant(functools.partial(_fail, compiled.name))}(error)"
