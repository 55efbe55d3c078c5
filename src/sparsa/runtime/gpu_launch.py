"""The step that launches a Triton or Gluon kernel. It is compiled, and checked against the card, when planned."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from sparsa.runtime import launcher
from sparsa.runtime.backend import disable_hopper
from sparsa.runtime.env import card_of
from sparsa.runtime.launcher import Descriptor, Parameter
from sparsa.runtime.plan import Draft, Planned, Step, current_draft
from sparsa.runtime.specs import Spec, first_spec, low_bits
from sparsa.runtime.symbols import Number, fixed, is_variable

_MOST_THREADS = 1024


class CannotLaunch(RuntimeError):
    """A kernel needs more than the card has, or Gluon does not work in this Triton."""


def first_that_fits(attempts: Iterable[Callable[[], object]]) -> None:
    """Plans the first of `attempts` whose kernels can all be launched."""
    steps, failure = current_draft().steps, None
    count = len(steps)
    for attempt in attempts:
        try:
            attempt()
            return
        except CannotLaunch as error:
            failure = str(error)
            del steps[count:]
    raise CannotLaunch(failure)


def gluon_module(name: str) -> ModuleType:
    """A module that imports Gluon, whose interface is experimental and fails in many ways when it changes."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        disable_hopper(error)
        raise CannotLaunch(str(error)) from error


class _Pointer:
    """Stands for a tensor while Triton compiles."""

    def __init__(self, dtype: torch.dtype, is_aligned: bool) -> None:
        self.dtype, self._address = dtype, 0 if is_aligned else 1

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        return 2**62  # On ROCm, a small storage would get 32-bit offsets.


class _Arguments:
    """Turns each argument into an example to compile for, and into the kernel's parameters.

    As in Triton, a kernel knows whether an integer is 1 or a multiple of 16, unless `do_not_specialize` names it.
    An integer inside a tuple is never specialised on. A complex tensor is a pointer to its real type.
    """

    def __init__(self, draft: Draft) -> None:
        self.draft, self.parameters = draft, list[Parameter]()

    def example(self, x: Any, on_value: bool, on_alignment: bool) -> Any:
        if x is None or callable(x):  # a Triton function
            return x
        if isinstance(x, Descriptor):
            self.parameters.append(Parameter("map", x))
            self.parameters += [self._integer(size) for size in x.shape] + [Parameter("q", n) for n in x.strides]
            rank, pointer = len(x.shape), _Pointer(x.base.dtype, True)
            return _tensor_descriptor(
                pointer, [1] * rank, [16] * (rank - 1) + [1], fixed(tuple(x.block_shape)), x.layout
            )
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(self.example(item, False, on_alignment) for item in x)
        if isinstance(x, Spec):
            self.parameters.append(Parameter("q", x))
            return _Pointer(x.dtype.to_real(), on_alignment and bool(low_bits(x) % 16 == 0))
        if isinstance(x.value if isinstance(x, Number) else x, float):
            self.parameters.append(Parameter("f", x))
            return 0.5
        if on_value and x == 1:
            return 1
        self.parameters.append(parameter := self._integer(x))
        return (16 if on_value and on_alignment and x % 16 == 0 else 3) + (2**40 if parameter.kind == "q" else 0)

    def _integer(self, x: Any) -> Parameter:
        if is_variable(x) and -(2**31) <= x.value < 2**31:
            self.draft.narrow.add(x.name)
            return Parameter("i", x)
        return Parameter("i" if -(2**31) <= x < 2**31 else "q", x)


def _tensor_descriptor(base: Any, shape: Any, strides: Any, block_shape: Any, layout: Any) -> Any:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return TensorDescriptor(base, list(shape), list(strides), list(block_shape), layout)


def _compile(kernel: Any, examples: dict[str, Any], options: dict[str, Any], device: torch.device) -> Any:
    """The kernel, loaded on the card."""
    from triton.runtime.errors import OutOfResources

    with torch.cuda.device(device):
        compiled = kernel.run(**examples, **options, grid=(1,), warmup=True)
        try:
            compiled[1, 1, 1]
        except OutOfResources as error:
            raise CannotLaunch(f"{compiled.name}: {error}") from None
    return compiled


def _fitted(kernel: Any, examples: dict[str, Any], options: dict[str, Any], device: torch.device) -> Any:
    """The compiled kernel. Its result is the same with fewer warps or stages, so those give way first."""
    card = card_of(device)
    options["num_warps"] = min(options.get("num_warps", 4), _MOST_THREADS // card.warp_size)
    options["enable_fp_fusion"] = True  # Triton 3.9 warns that it will stop being the default.
    if card.vendor != "cuda" or options.get("maxnreg") is None:
        options.pop("maxnreg", None)
    for stages in range(options.get("num_stages", 1), 1, -1):
        with contextlib.suppress(RuntimeError):  # It does not fit, or Triton fails to pipeline a user's function.
            return _compile(kernel, examples, options | {"num_stages": stages}, device)
    try:
        return _compile(kernel, examples, options | {"num_stages": 1} if "num_stages" in options else options, device)
    except (CannotLaunch, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        if not kernel.is_gluon():
            raise
        disable_hopper(error)
        raise CannotLaunch(str(error)) from error


def _through_triton(compiled: Any, programs: int, *arguments: Any) -> None:
    compiled[programs, 1, 1](*[_tensor_descriptor(*x) if isinstance(x, Descriptor) else x for x in arguments])


def _interpret(kernel: Any, programs: int, *arguments: Any) -> None:
    kernel.run(*map(_as_real, arguments), grid=(programs,), warmup=False)


def _as_real(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_as_real, x))
    return torch.view_as_real(x) if isinstance(x, torch.Tensor) and x.is_complex() else x


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Adds a launch of `programs` programs. `options` are more arguments, by name, and Triton's own options."""
    if programs == 0:
        return
    draft, declared = current_draft(), inspect.signature(kernel.fn).parameters
    given = dict(zip(declared, arguments, strict=False))
    given |= {name: options.pop(name, declared[name].default) for name in list(declared)[len(arguments) :]}
    constants = {name: fixed(given[name]) for name in declared if "constexpr" in str(declared[name].annotation)}
    given |= constants
    draft.device = device = first_spec(tuple(given.values())).device
    if card_of(device).vendor == "interpreter":
        start, compiled, code = functools.partial(_interpret, kernel), None, None
    else:
        lowered, examples = _Arguments(draft), {}
        for one in kernel.params:
            specialises = not one.do_not_specialize, not (one.do_not_specialize or one.do_not_specialize_on_alignment)
            x = given[one.name]
            examples[one.name] = x if one.name in constants else lowered.example(x, *specialises)
        compiled = _fitted(kernel, examples, {name: fixed(x) for name, x in options.items()}, device)
        start = functools.partial(_through_triton, compiled)
        code = launcher.launch_code(draft, compiled, programs, lowered.parameters)
    draft.steps.append(Step(kernel.__name__, code or draft.spell_call(start, (programs, *given.values())), compiled))


def launch_now(kernel: Any, programs: int, *arguments: Any) -> None:
    """Runs one kernel on real tensors, as the builder of a table does."""
    _alone(kernel)(programs, *arguments)


@functools.cache
def _alone(kernel: Any) -> Planned[None]:
    return Planned(functools.partial(launch, kernel))
