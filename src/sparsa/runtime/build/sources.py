"""What the C++ and CUDA builders share: finding a kernel's headers, spelling its defines, and their error."""

import re
from collections.abc import Mapping
from pathlib import Path

INCLUDE_ROOT = Path(__file__).resolve().parents[2] / "kernels"
_QUOTED_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


class BuildError(RuntimeError):
    """A kernel did not compile or load. The message holds the compiler's own."""


def source_texts(source: Path) -> list[bytes]:
    """The contents of `source` and of every header that it includes in quotes, directly or not."""
    texts: dict[Path, bytes] = {}
    pending = [source.resolve()]
    while pending:
        path = pending.pop()
        if path in texts:
            continue
        texts[path] = path.read_bytes()
        for name in _QUOTED_INCLUDE.findall(texts[path]):
            candidates = (folder / name.decode() for folder in (path.parent, INCLUDE_ROOT))
            pending += [header.resolve() for header in candidates if header.is_file()][:1]
    return list(texts.values())


def source_label(source: Path) -> str:
    """A short name for a kernel's cache entries, such as `eig-cpu`."""
    return f"{source.parent.name}-{source.stem}"


def define_flags(defines: Mapping[str, object]) -> list[str]:
    """`-DNAME=value` flags in a fixed order, with bools as 0 and 1."""
    return [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in sorted(defines.items())]
