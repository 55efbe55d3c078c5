"""The step that calls a C++ kernel."""

import ctypes
import functools
import struct
from collections.abc import Iterator
from typing import Any

from sparsa.runtime.build.cpp import Library
from sparsa.runtime.plan import Draft, Step, current_draft
from sparsa.runtime.specs import Spec
from sparsa.runtime.symbols import Number

_TYPES = {"q": ctypes.c_int64, "d": ctypes.c_double}


def _words(draft: Draft, x: Any) -> Iterator[tuple[str, str]]:
    """The format and the expression of each eight bytes."""
    if isinstance(x, tuple):
        for item in x:
            yield from _words(draft, item)
    elif isinstance(x, Spec):
        if not x.is_cpu:
            raise ValueError(f"a C++ kernel takes CPU tensors, got one on {x.device}")
        yield "q", draft.address(x)
    else:
        yield (
            "d" if isinstance(x.value if isinstance(x, Number) else x, float) else "q",
            draft.spell(0 if x is None else x),
        )


def _fail(name: str) -> None:
    raise MemoryError(f"the C++ kernel {name} could not allocate its scratch memory")


def call_kernel(library: Library, name: str, *arguments: Any, may_fail: bool = False) -> None:
    """Adds a call of an exported function, which runs without the GIL.

    Tensors and None go as pointers, ints and bools as `int64_t` and floats as `double`. A tuple goes as a pointer to a
    structure of those, in which a tuple is a member structure. With `may_fail`, a result of 1 means no memory.
    """
    draft, types, codes = current_draft(), list[Any](), []
    for argument in arguments:
        forms, expressions = zip(*_words(draft, argument), strict=True)
        is_structure = isinstance(argument, tuple)
        pack = draft.constant(struct.Struct("".join(forms)).pack) if is_structure else ""
        types.append(ctypes.c_char_p if is_structure else _TYPES[forms[0]])
        codes.append(f"{pack}({', '.join(expressions)})")
    code = f"{draft.constant(library.bind(name, *types))}({', '.join(codes)})"
    draft.steps.append(
        Step(name, f"if {code}: {draft.constant(functools.partial(_fail, name))}()" if may_fail else code)
    )
