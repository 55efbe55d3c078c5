"""Writes the manual's generated parts: `python docs/generate.py`."""

import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
from matplotlib.figure import Figure

from sparsa import masks
from sparsa.runtime.dispatch import HANDLERS

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py. -->"
MODULES = ["", ".masks", ".nn", ".io", ".linalg", ".jagged", ".hf", ".distributed", ".compat.pyg"]
# By the module of their handlers.
GROUPS = {
    "sdpa": "Attention",
    "matmul": "Products",
    "linear": "Products",
    "einsum": "Products",
    "masked_matmul": "Products",
    "softmax": "Softmax",
    "reduce": "Reductions",
    "extremes": "Reductions",
    "lookups": "Single entries",
    "matrices": "Triangles and block structure",
    "summaries": "Comparisons and norms",
    "rows": "Normalisation",
    "leading": "Transposes and leading dimensions",
    "shapes": "Slicing and joining",
    "indexed": "Gather and scatter",
    "pointwise": "Pointwise",
}
GALLERY = """
causal(256)
sliding_window(256, 47)
dilated(64, 32, step=4)
documents([60, 120, 76], causal=True)
padding([180], 256)
global_tokens(64, [0, 1, 32])
prefix_lm(256, 80)
longformer(128, 8, [0, 64])
bigbird(256, block_size=8)
fixed(256, block_size=8)
variable(256, local_blocks=(2, 4))
neighborhood((16, 16), 5)
axial((12, 12))
swin((16, 16), 8, shift=4)
random_blocks(256, 0.2, block_size=16)
vertical_slash(128, [0, 40], [0, 1, 24])
top_blocks(q, k, 3, block_size=16)
from_layout(torch.eye(8), 32)
from_dense(torch.rand(64, 64) < 0.1)
from_function(lambda b, h, i, j: i & j == 0, (128, 128))
""".strip().splitlines()


def _signature(function: object, is_method: bool) -> str:
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    if any(x.kind is x.VAR_KEYWORD and x.name == "kwargs" for x in parameters):
        return ""  # It is not built by calling it.
    return str(inspect.Signature(parameters[is_method and parameters[0].name == "self" :])).replace("<factory>", "...")


def _prose(documented: object) -> str:
    """A docstring as Markdown, with its `Args:` and `Attributes:` as lists."""
    text = inspect.cleandoc(documented.__doc__ or "")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"\n {4}(\*{0,2}\w+): ", r"\n- `\1`: ", text)
    return re.sub(r"(?m)^(Args|Attributes):$", r"\1:\n", re.sub(r"\n {4}", " ", text))


def _entry(name: str, value: object) -> list[str]:
    is_tuple = isinstance(value, type) and issubclass(value, tuple)
    lines = [f"### `{name}{_signature(value, False)}`"]
    if not (is_tuple and value.__doc__.startswith(value.__name__)):
        lines.append(_prose(value))
    for member, raw in vars(value).items() if isinstance(value, type) else ():
        bound = getattr(value, member, None)
        if not member.startswith("_") and isinstance(raw, property) and raw.__doc__:
            lines.append(f"**`.{member}`** {_prose(raw)}")
        elif not member.startswith("_") and inspect.isroutine(bound) and bound.__doc__:
            lines.append(f"**`.{member}{_signature(bound, True)}`** {_prose(bound)}")
    return lines


def api() -> str:
    parts = [
        "# API reference",
        NOTICE,
        "Only the names on this page and in the [drop-in modules](migrating.md) of `sparsa.compat` are public.",
    ]
    seen = []
    for module in (importlib.import_module(f"sparsa{suffix}") for suffix in MODULES):
        parts.append(f"## {module.__name__}")
        for name in module.__all__:
            if callable(value := getattr(module, name)) and value not in seen:
                seen.append(value)
                parts += _entry(name, value)
    return "\n\n".join(parts) + "\n"


def operations() -> str:
    groups = defaultdict(set)
    for function, handlers in HANDLERS.items():
        # These are mostly refusals.
        handlers = [x for x in handlers if getattr(x, "__module__", None) != "sparsa.functional.memory"]
        if not handlers or function is torch.zeros_like:
            continue
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if name.isidentifier() and not name.startswith("_") and not name.endswith("_"):
            name = re.sub("^(linalg|special)_", r"\1.", name)
            for handler in handlers:
                package, _, module = getattr(handler, "func", handler).__module__.rpartition(".")
                groups["Masks" if package == "sparsa.masks" else GROUPS.get(module, "Filling and copying")].add(name)
    parts = [
        "# Supported operations",
        NOTICE,
        "These PyTorch names accept sparse tensors, as functions of `torch` or `torch.nn.functional` and as methods.\n"
        "So do Python's operators, indexing, the in-place forms of pointwise operations, `to`, `clone`, `detach`,\n"
        "`copy_`, `mT` and `zeros_like` and its kin. Anything else raises `NotImplementedError`. Results are on\n"
        "the [meanings](meanings.md) page. The last section is for `Mask`.",
    ]
    for title in dict.fromkeys([*GROUPS.values(), "Filling and copying", "Masks"]):
        if groups[title]:
            parts += [f"## {title}", textwrap.fill(", ".join(f"`{name}`" for name in sorted(groups[title])), 120)]
    return "\n\n".join(parts) + "\n"


def gallery() -> Figure:
    torch.manual_seed(0)
    names = vars(masks) | {"torch": torch, "q": torch.randn(1, 1, 256, 16), "k": torch.randn(1, 1, 256, 16)}
    figure = Figure(figsize=(11, 9.6), dpi=90, layout="constrained")
    for call, axes in zip(GALLERY, figure.subplots(4, 5).flat, strict=True):
        eval(call, names).plot(axes)
        axes.set(xticks=[], yticks=[], xlabel="", ylabel="")
        axes.set_title(textwrap.fill(call, 32), fontsize=8)
    return figure


PAGES = {"api.md": api, "operations.md": operations}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write())
    gallery().savefig(DOCS / "masks.png")
