"""`torch.testing.assert_close` has no hook for a subclass that lacks the dense operations."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.testing._comparison import TensorLikePair


def compare_through(kind: type, plain: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    """Where either tensor is a `kind`, the values compared are `plain(actual, expected)`."""
    admit, compare = TensorLikePair._process_inputs, TensorLikePair._compare_values

    @functools.wraps(admit)
    def process_inputs(pair: Any, actual: Any, expected: Any, *, allow_subclasses: bool, **others: Any) -> Any:
        if allow_subclasses and isinstance(actual, kind) and isinstance(expected, kind):  # Neither need be the other's.
            return actual, expected
        return admit(pair, actual, expected, allow_subclasses=allow_subclasses, **others)

    @functools.wraps(compare)
    def compare_values(pair: Any, actual: Tensor, expected: Tensor) -> None:
        is_ours = isinstance(actual, kind) or isinstance(expected, kind)
        compare(pair, *(plain(actual, expected) if is_ours else (actual, expected)))

    TensorLikePair._process_inputs = process_inputs  # type: ignore[method-assign, assignment]
    TensorLikePair._compare_values = compare_values  # type: ignore[method-assign, assignment]
