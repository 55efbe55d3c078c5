"""Checks on what a header claims, made before anything of that size is allocated."""

from collections.abc import Sequence


def parse_sizes(words: Sequence[bytes], names: Sequence[str]) -> list[int]:
    if len(words) != len(names) or not all(word.isdigit() for word in words):
        found = b" ".join(words)[:60].decode(errors="replace")
        raise ValueError(f"expected a line with the numbers of {', '.join(names)}, got {found!r}")
    return [int(word) for word in words]


def check_shape(shape: Sequence[int], limit: int) -> None:
    if len(shape) != 2:
        raise ValueError(f"expected a matrix, got shape {tuple(shape)}")
    if max(shape) > limit:
        raise ValueError(
            f"it claims {shape[0]} rows and {shape[1]} columns, more than the limit of {limit}; "
            "pass a larger max_rows if that is right"
        )
