"""Plans: the buffers that a call allocates and the steps that it runs, worked out once for all calls like it.

A planner never sees a tensor. It gets a `Spec` for each tensor, a `Number` for each number and a `Handle` for each
other object, and whatever it decides on is a condition that each run checks first. So a plan cannot go stale, and a new
length or a new pattern finds the old plan.
"""

import contextlib
import functools
import inspect
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from sparsa.runtime.specs import Buffer, Given, Spec, contiguous_strides
from sparsa.runtime.symbols import VARIABLE, Number, Source, fixed, spelled
from sparsa.runtime.torch_private import shortcuts, streams
from sparsa.runtime.torch_private.subclass import eager_after_breaks

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MISS = object()  # what a plan returns for a call that does not meet its conditions
_MOST_PLANS = 256
_MOST_HINTS = 4096
_MOST_BARE = 4


class Step(NamedTuple):
    name: str  # of the kernel or the function
    code: str
    compiled: Any = None  # Triton's kernel


class Plan(NamedTuple):
    """`run` takes the planner's arguments, with real tensors. `source` is its Python."""

    buffers: tuple[str, ...]
    steps: tuple[Step, ...]
    source: str
    run: Callable[..., Any]


class Handle:
    """An object, such as a pattern, whose attributes and methods are looked at again by each run."""

    def __init__(self, draft: "Draft", name: str, value: object) -> None:
        self.__dict__["_of"] = draft, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._of[2])

    def __getattr__(self, attribute: str) -> Any:
        draft, name, value = self._of
        if inspect.isfunction(method := getattr(type(value), attribute, None)):
            return functools.partial(draft.observe, method, self)
        return draft.evaluate(f"{name}.{attribute}", lambda: getattr(value, attribute))


class Draft(Source):
    """A plan while it is made."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.narrow: set[str] = set()  # variables that kernels take as int32
        self.device: torch.device | None = None  # of the kernels
        self._evaluated: dict[str, Any] = {}

    def symbolic(self, name: str, value: Any) -> Any:
        """What the planner gets for `value`, which the variable `name` holds."""
        if isinstance(value, Tensor):
            self.require(f"{name} is not None")
            return Given(self, name, value)
        if value is None or isinstance(value, bool | torch.dtype):
            self.require(f"{name} is {self.constant(value)}")
            return value
        if isinstance(value, str | torch.device) or callable(value):
            self.require(f"{name} == {self.constant(value)}")
            return value
        self.require(f"{name}.__class__ is {self.constant(type(value))}")
        if isinstance(value, int | float):
            return Number(self, name, value)
        if not isinstance(value, tuple | list):
            return Handle(self, name, value)
        return getattr(value, "_make", tuple)(map(self.symbolic, self.assign(name, len(value)), value))

    def evaluate(self, expression: str, compute: Callable[[], Any]) -> Any:
        if expression not in self._evaluated:
            with _drafting(None):
                value = compute()
            self._evaluated[expression] = self.symbolic(self.assign(expression)[0], value)
        return self._evaluated[expression]

    def observe(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.evaluate(self.spell_call(function, arguments), lambda: function(*map(_present_value, arguments)))

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        name = getattr(function, "__qualname__", type(function).__name__)
        self.steps.append(Step(name, self.spell_call(function, arguments)))

    def spell_call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> str:
        return f"{self.constant(function)}({', '.join(map(self.spell, arguments))})"

    def spell(self, x: Any) -> str:
        """The expression for the real value of `x`."""
        if type(x) is Handle:
            return x._of[1]
        if isinstance(x, Given | Buffer):
            return x.name
        if isinstance(x, Spec):
            start = f"{x.base.name}.storage_offset() + " * isinstance(x.base, Given) + self.spell(x.offset)
            view = f"{x.base.name}.as_strided({self.spell(x.shape)}, {self.spell(x.strides)}, {start})"
            return view if x.viewed_as is None else f"{view}.view({self.constant(x.viewed_as)})"
        if not isinstance(x, tuple | list):
            return spelled(x if type(x) is Number else fixed(x), self)
        items = "".join(f"{self.spell(item)}, " for item in x)
        if hasattr(x, "_make"):
            return f"{self.constant(type(x))}({items})"
        return f"[{items}]" if isinstance(x, list) else f"({items})"

    def address(self, x: Spec) -> str:
        """The expression for where `x` starts."""
        if isinstance(x.base, Given):
            return self.spell(x.base.address + x.offset * x.element_size())
        return f"{x.base.pointer} + {self.spell(x.offset * x.element_size())}".removesuffix(" + 0")

    def finish(self, parameters: Sequence[str], results: Any) -> Plan:
        returned = f"return {self.spell(results)}"
        self.device = self.device or next((buffer.device for buffer in self.buffers if buffer.is_cuda), None)
        index, signature, body = self.device and self.device.index, f"run({', '.join(parameters)})", []
        if self.narrow:
            fits = self.constant(struct.Struct(f"{len(self.narrow)}i").pack)
            body += [
                f"try: {fits}({', '.join(sorted(self.narrow))})",
                f"except {self.constant(struct.error)}: return MISS",
            ]
        if index is not None:
            body.append(f"if {self.constant(streams.current_device)}() != {index}:")
            body.append(f"    with {self.constant(torch.cuda.device)}({index}): return {signature}")
            body.append(f"stream = {self.constant(streams.raw_stream)}({index})")
        allocations, effects = self._with_buffers([*(step.code for step in self.steps), returned])
        source = "\n    ".join([f"def {signature}:", *self.text(body + effects), *body, *effects])
        namespace = {**self.namespace, "MISS": MISS, "stream": 0}
        exec(compile(source, "<sparsa plan>", "exec"), namespace)
        return Plan(tuple(allocations), tuple(self.steps), source, namespace["run"])

    def _with_buffers(self, codes: list[str]) -> tuple[list[str], list[str]]:
        """The allocations, and all the lines. A buffer is allocated for its first step, and freed after its last.

        On a GPU, one that kernels alone use is bare memory, in a third of a tensor's time. That is freed at the end.
        """
        used = [set(VARIABLE.findall(code)) for code in codes]
        before: list[list[str]] = [[] for _ in codes]
        allocations, bare = list[str](), list[str]()
        for buffer in self.buffers:
            if not (users := [at for at, names in enumerate(used) if buffer.name in names or buffer.pointer in names]):
                continue
            is_tensor = not buffer.is_cuda or any(buffer.name in names for names in used)
            if not is_tensor and all(step.compiled for step in self.steps[users[-1] :]) and len(bare) < _MOST_BARE:
                size = self.spell(buffer.numel() * buffer.element_size())
                lines = [f"{buffer.pointer} = {self.constant(streams.raw_allocate)}({size}, stream)"]
                bare.append(buffer.pointer)
            else:
                allocate = shortcuts.allocator_for(buffer.device)
                lines = [f"{buffer.name} = {self.spell_call(allocate, (buffer.shape, buffer.strides, buffer.dtype))}"]
                lines += [f"{buffer.pointer} = {buffer.name}.data_ptr()"] * any(buffer.pointer in x for x in used)
                if users[-1] < len(codes) - 2:
                    before[users[-1] + 1].insert(0, f"del {buffer.name}")
            allocations.append(lines[0])
            before[users[0]] += lines
        lines = [line for first, code in zip(before, codes, strict=True) for line in (*first, code)]
        if bare:
            frees = [f"    if {pointer}: {self.constant(streams.raw_free)}({pointer})" for pointer in bare]
            lines = [" = ".join([*bare, "0"]), "try:", *[f"    {line}" for line in lines], "finally:", *frees]
        return allocations, lines


def _present_value(x: Any) -> Any:
    if type(x) is Handle:
        return x._of[2]
    if isinstance(x, Spec):
        raise TypeError("a plan cannot depend on what a tensor holds")
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))(map(_present_value, x))
    return x.value if type(x) is Number else fixed(x)


class _Thread(threading.local):
    draft: Draft | None = None


_thread = _Thread()


@contextlib.contextmanager
def _drafting(draft: Draft | None) -> Iterator[None]:
    previous, _thread.draft = _thread.draft, draft
    try:
        yield
    finally:
        _thread.draft = previous


def current_draft() -> Draft:
    assert _thread.draft is not None, "only a planner can add a step"
    return _thread.draft


def observed(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function of anything but tensors, by position: a plan that calls it does so again at each run."""

    @functools.wraps(function)
    def observe(*arguments: Any) -> Any:
        return function(*arguments) if _thread.draft is None else _thread.draft.observe(function, *arguments)  # type: ignore[call-arg]

    return observe  # type: ignore[return-value]


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    """A buffer, for a planner that has no spec to call `new_empty` on."""
    return Buffer(current_draft(), shape, contiguous_strides(shape), dtype, device)


def step(function: Callable[..., object], *arguments: Any) -> None:
    """Adds a call of `function` on real tensors. It writes its results into some of them, and closes over nothing."""
    current_draft().call(function, *arguments)


def make_plan(planner: Callable[..., Any], *arguments: Any) -> Plan:
    draft = Draft()
    parameters = [draft.fresh() for _ in arguments]
    try:
        with _drafting(draft):
            return draft.finish(parameters, planner(*map(draft.symbolic, parameters, arguments)))
    finally:
        vars(draft).clear()  # It holds the call's tensors, in cycles. A symbol that escaped now fails when used.


class Planned(Generic[Result]):
    """Runs a planner's plan on real tensors, and makes one if none of those that it has will do.

    Calls with the same `hint` try the same plan first. A poor hint costs time, but never changes a result.
    """

    def __init__(self, planner: Callable[..., Result], hint: Callable[..., Any] | None = None) -> None:
        self.planner, self.plans, self._hint = planner, list[Plan](), hint
        self._likely: dict[Hashable, Callable[..., Any]] = {}
        _everything_planned.add(self)

    @eager_after_breaks
    def __call__(self, *arguments: Any) -> Result:
        hint = self._hint and self._hint(*arguments)
        likely = self._likely.get(hint)
        if likely is not None and (results := likely(*arguments)) is not MISS:
            return results
        if len(self._likely) >= _MOST_HINTS:
            self._likely.clear()
        for plan in self.plans:
            if plan.run is not likely and (results := plan.run(*arguments)) is not MISS:
                break
        else:
            for _ in range(3):  # Another thread may change a setting between the two lines.
                plan = make_plan(self.planner, *arguments)
                if (results := plan.run(*arguments)) is not MISS:
                    break
            else:
                raise RuntimeError(f"a call does not meet the conditions of its own plan:\n{plan.source}")
        # A new list, because another thread may be going through this one.
        self.plans = [plan, *[other for other in self.plans if other is not plan]][:_MOST_PLANS]
        self._likely[hint] = plan.run
        return results


_everything_planned: weakref.WeakSet[Planned[Any]] = weakref.WeakSet()


def forget_plans() -> None:
    for planned in list(_everything_planned):
        planned.plans, planned._likely = [], {}
