"""Sparse tensors, fused sparse attention and sparse layers for PyTorch."""

import importlib
import pathlib
import sys

__version__ = "0.1.0"
_root = pathlib.Path(__file__).parent
_names = ["runtime.backend", "pattern", "tensor", "masks"]
_names += [f"functional.{p.stem}" for p in sorted(_root.glob("functional/[a-z]*.py"))]
for _name in [*_names, "nn", "io", "linalg", "jagged", "hf"]:
    try:
        _module = importlib.import_module(f"sparsa.{_name}")
        if _name in _names:
            globals().update(
                {n: getattr(_module, n) for n in getattr(_module, "__all__", []) if _name != "masks" or n == "Mask"}
            )
    except Exception as _error:
        if getattr(_error, "name", "") != f"sparsa.{_name}":
            print(f"[dev] sparsa.{_name} failed to import: {_error!r}", file=sys.stderr)

try:
    from sparsa.nn.checkpoint import load_state_dict as load_state_dict
    from sparsa.nn.pruning import prune as prune
    from sparsa.nn.regrowth import regrow as regrow
except Exception as _error:
    print(f"[dev] pruning failed to import: {_error!r}", file=sys.stderr)
