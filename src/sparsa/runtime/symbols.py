"""The numbers that a planner computes with, and the Python that repeats its arithmetic at each run.

Arithmetic on a `Number` gives another, for any value. A decision taken on one becomes a condition of the plan: `if` and
`min` require the same outcome, while `int`, `range`, hashing and formatting require the same value.
"""

import collections
import dataclasses
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

Value = TypeVar("Value")

VARIABLE = re.compile(r"\bv\d+\b")


class _Line(NamedTuple):
    targets: tuple[str, ...]  # none for a condition
    expression: str
    is_arithmetic: bool = False


class Source:
    """What a plan reads from its arguments and requires of them. It holds no text but sparsa's own, and integers."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.fixed: set[str] = set()  # variables that are required to keep their value
        self._lines: list[_Line] = []
        self._variables: dict[str, tuple[str, ...]] = {}
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def constant(self, value: object) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        if isinstance(value, Tensor):
            raise TypeError("a plan cannot hold a tensor: make it an argument or a table")
        name = next((name for name, known in self.namespace.items() if known is value), f"c{len(self.namespace)}")
        self.namespace[name] = value
        return name

    def assign(self, expression: str, count: int | None = None, is_arithmetic: bool = False) -> tuple[str, ...]:
        """The variable that holds an expression, or the `count` variables that it is required to unpack into."""
        expression = expression if count is None else f"*{expression}"
        if expression not in self._variables:
            self._variables[expression] = tuple(self.fresh() for _ in range(1 if count is None else count))
            self._lines.append(_Line(self._variables[expression], expression, is_arithmetic))
        return self._variables[expression]

    def require(self, condition: str) -> None:
        if (line := _Line((), condition)) not in self._lines:
            self._lines.append(line)

    def text(self, body: Sequence[str]) -> list[str]:
        """The conditions, and whatever they and `body` use. A number that is used once gets no variable."""
        uses, kept = collections.Counter(VARIABLE.findall(" ".join(body)) * 2), []
        for line in reversed(self._lines):
            if not line.targets or line.expression.startswith("*") or any(uses[target] for target in line.targets):
                uses.update(VARIABLE.findall(line.expression))
                kept.append(line)
        inlined: dict[str, str] = {}
        text = []
        for targets, expression, is_arithmetic in reversed(kept):
            expression = VARIABLE.sub(lambda found: inlined.get(found[0], found[0]), expression)
            if expression.startswith("*"):
                text += [f"try: [{', '.join(targets)}] = {expression[1:]}", "except ValueError: return MISS"]
            elif not targets:
                text.append(f"if not ({expression}): return MISS")
            elif is_arithmetic and uses[targets[0]] == 1:
                inlined[targets[0]] = f"({expression})"
            else:
                text.append(f"{targets[0]} = {expression}")
        return text


class Number:
    """An int, a float or a bool that is known when the plan runs. `value` is what it is in the call being planned."""

    def __init__(self, source: Source, name: str, value: Any) -> None:
        self.source, self.name, self.value = source, name, value

    def fix(self) -> Any:
        self.source.require(f"{self.name} == {self.source.constant(self.value)}")
        self.source.fixed.add(self.name)
        return self.value

    def __bool__(self) -> bool:
        if is_variable(self):
            self.source.require(self.name if self.value else f"not {self.name}")
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.fix())

    def __float__(self) -> float:
        return float(self.fix())

    def __hash__(self) -> int:
        return hash(self.fix())

    def __repr__(self) -> str:
        return repr(self.fix())

    def __format__(self, specification: str) -> str:
        return format(self.fix(), specification)

    def __neg__(self) -> Any:
        return compute("-{}", operator.neg, self)

    def __round__(self) -> Any:
        return compute("round({})", round, self)

    def bit_length(self) -> Any:
        return compute("({}).bit_length()", int.bit_length, self)


def is_variable(x: Any) -> bool:
    return type(x) is Number and x.name not in x.source.fixed


def spelled(x: Any, source: Source) -> str:
    """A number, or a constant, in a plan's source."""
    return x.name if is_variable(x) else source.constant(x.value if type(x) is Number else x)


def compute(template: str, function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, which `template` spells. It is a `Number` if any operand can vary."""
    value = function(*(x.value if type(x) is Number else x for x in operands))
    source = next((x.source for x in operands if is_variable(x)), None)
    if source is None:
        return value
    expression = template.format(*(spelled(x, source) for x in operands))
    return Number(source, source.assign(expression, is_arithmetic=True)[0], value)


def _define(name: str, sign: str, identity: int | None = None, commutes: bool = False) -> None:
    function = getattr(operator, f"__{name}__")

    def apply(left: Any, right: Any) -> Any:
        if not all(isinstance(x, Number | int | float) for x in (left, right)):
            return NotImplemented
        left, right = (x.value if type(x) is Number and not is_variable(x) else x for x in (left, right))
        if commutes and (type(left) is not Number or (type(right) is Number and right.name < left.name)):
            left, right = right, left
        if type(right) is int and right == identity and type(getattr(left, "value", left)) is not bool:
            return left
        if type(right) is int and (name, right) in (("mul", 0), ("and", 0), ("mod", 1)):
            return 0
        if type(left) is type(right) is Number and left.name == right.name and sign in ("==", "!=", "<", ">", "-"):
            return function(left.value, right.value)
        return compute(f"{{}} {sign} {{}}", function, left, right)

    setattr(Number, f"__{name}__", apply)
    if hasattr(int, f"__r{name}__"):
        setattr(Number, f"__r{name}__", lambda right, left: apply(left, right))


for _operation in (
    ("add", "+", 0, True), ("mul", "*", 1, True), ("or", "|", 0, True), ("and", "&", None, True), ("sub", "-", 0),
    ("floordiv", "//", 1), ("truediv", "/"), ("mod", "%"), ("pow", "**"), ("lshift", "<<"), ("rshift", ">>"),
    ("eq", "==", None, True), ("ne", "!=", None, True), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="),
):  # fmt: skip
    _define(*_operation)


def smaller(first: Any, second: Any) -> Any:
    """`min`, without requiring the same one to be smaller at every run."""
    return compute("{0} if {0} < {1} else {1}", min, first, second)


def larger(first: Any, second: Any) -> Any:
    return compute("{0} if {0} > {1} else {1}", max, first, second)


def either(condition: Any, chosen: Any, other: Any) -> Any:
    """`chosen if condition else other`, decided at each run."""
    return compute("{1} if {0} else {2}", lambda test, a, b: a if test else b, condition, chosen, other)


def fixed(x: Value) -> Value:
    """`x` with plain numbers in place of each `Number`, through tuples and dataclasses."""
    given: Any = x
    if type(x) is Number:
        return given.fix()
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        changed = {name: field for name, old in vars(x).items() if (field := fixed(old)) is not old}
        return dataclasses.replace(given, **changed) if changed else x
    if type(x) is tuple or hasattr(type(x), "_make"):
        make: Any = getattr(type(x), "_make", tuple)
        return make(map(fixed, given))
    return x
