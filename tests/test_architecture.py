"""Imports point one way, private PyTorch stays in one folder, and the public names only grow."""

import ast
import functools
import graphlib
import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sparsa

ROOT = Path(sparsa.__file__).parent
# A folder may import from those before it.
LAYERS = [
    "runtime",
    "pattern",
    "scores",
    "support",
    "kernels",
    "tensor",
    "masks",
    "functional",
    "jagged",
    "io",
    "linalg",
    "nn",
    "hf",
]
LAYERS += ["compat", "distributed", "compiler", "cli"]
PUBLIC_MODULES = ["", ".masks", ".nn", ".io", ".linalg", ".jagged", ".hf", ".distributed", ".compat.blksprs"]
PUBLIC_MODULES += [".compat.flex_attention", ".compat.flash_attn", ".compat.pyg"]


def _sources():
    return [(path.relative_to(ROOT), path.read_text()) for path in sorted(ROOT.rglob("*.py"))]


@functools.cache
def _imports(text):
    """Each imported name, with whether it is imported when the code runs. Those inside functions count too."""

    def visit(node, runs):
        if isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", runs) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, runs) for alias in node.names)
        elif not isinstance(node, ast.expr):
            runs = runs and not (isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING")
            for child in ast.iter_child_nodes(node):
                yield from visit(child, runs)

    return dict(sorted(visit(ast.parse(text), True)))


def test_imports_point_one_way():
    for path, text in _sources():
        if not (own := path.parts[0].removesuffix(".py")).startswith("__"):
            used = {name.split(".")[1] for name in _imports(text) if name.startswith("sparsa.")}
            assert used <= set(LAYERS[: LAYERS.index(own) + 1]), path


def test_imports_form_no_cycle():
    texts = {".".join(("sparsa", *path.with_suffix("").parts)).removesuffix(".__init__"): x for path, x in _sources()}
    graph = {
        module: {x if x in texts else x.rpartition(".")[0] for x, runs in _imports(text).items() if runs}
        for module, text in texts.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(texts)  # A CycleError names the modules.


def test_private_pytorch_stays_in_one_folder():
    for path, text in _sources():
        if "torch_private" not in path.parts:
            assert not re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*|\._version\b", text + " ".join(_imports(text))), (
                path
            )


def test_importing_touches_no_compiler_and_no_gpu():
    code = (
        "import sys, subprocess, torch; subprocess.Popen = None; before = set(sys.modules); import sparsa;"
        "sparsa.masks, sparsa.nn, sparsa.io, sparsa.linalg; assert not torch.cuda.is_initialized();"
        "heavy = {'triton', 'scipy', 'transformers', 'torch._dynamo', 'torch._inductor'} & (set(sys.modules) - before);"
        "assert not heavy, heavy"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def public_surface():
    """Each public name, with the parameters of those that are functions."""
    modules = {f"sparsa{suffix}": importlib.import_module(f"sparsa{suffix}") for suffix in PUBLIC_MODULES}
    found = {f"{prefix}.{name}": getattr(module, name) for prefix, module in modules.items() for name in module.__all__}
    return {name: inspect.signature(x).parameters if inspect.isfunction(x) else {} for name, x in found.items()}


@pytest.mark.parametrize(
    "released", sorted(Path(__file__).parent.glob("fixtures/public_names_*.json")), ids=lambda p: p.stem
)
def test_released_names_and_parameters_remain(released):
    now = public_surface()
    for name, parameters in json.loads(released.read_text()).items():
        positional = [key for key, x in now[name].items() if x.kind < x.KEYWORD_ONLY]
        assert set(parameters) <= set(now[name]), name
        assert all(positional.index(key) == n for n, key in enumerate(parameters) if key in positional), name
