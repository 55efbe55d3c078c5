"""`sparsa.export` and `sparsa.load_exported`."""

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsa.compiler.export import archive, inputs
from sparsa.kernels.matmul import stacked_op  # noqa: F401  (a graph may name its operator)
from sparsa.pattern.pattern import ConstantIndices
from sparsa.runtime.torch_private.interception import tree_leaves
from sparsa.runtime.tuning.tuner import state

__all__ = ["export", "load_exported"]


def export(
    model: Callable[..., Any],
    example_inputs: Sequence[Any] | Tensor,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
) -> None:
    """Writes one file that runs the model for inference, without its source and without tuning.

    Args:
        model: A module, in the mode that it is to run in, or a function. It is run once on the examples.
        example_inputs: Its positional arguments. Masks, patterns and sparse tensors may be among them.
        path: The file, which appears whole or not at all.
        dynamic_shapes: As for `torch.export.export`. The sizes of a sparse input that it leaves out follow the others.
    """
    from sparsa.compiler.export.tracing import trace
    from sparsa.runtime.torch_private.compiler import argument_names

    examples = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
    if not callable(model) or not isinstance(examples, tuple | list):
        raise TypeError(
            f"export takes a model and a tuple of inputs, got {type(model).__name__} and {type(examples).__name__}"
        )
    model = getattr(model, "_orig_mod", model)  # A compiled module wraps the one to trace.
    buffers = _buffers_of(model)
    with torch.no_grad():
        outputs = [x for x in tree_leaves(model(*examples)) if isinstance(x, Tensor)]
        if any(hasattr(type(x), "pattern") for x in outputs):
            raise TypeError("an exported model must return dense tensors; return to_dense() or values()")
        program = trace(model, examples, dynamic_shapes)
    if assigned := [name for name, x in _buffers_of(model).items() if buffers.get(name, x) is not x]:
        message = f"the model assigns to its buffers {assigned}, which an export does not repeat; write with copy_"
        warnings.warn(message, stacklevel=2)
    forms = [inputs.form_of(x) for x in examples]
    # Fusing has changed which problems there are. The program shares its tensors with the model.
    with state().memory.recording() as used, _restoring([*program.buffers(), *program.constants.values(), examples]):
        _Exported(program.module(), forms, ())(*examples)

    device = next((x.device for x in outputs if not x.is_cpu), torch.device("cpu"))
    # A mask's description is read on the host, wherever the model runs.
    descriptions = {
        getattr(value[0] if name == "mask" and value else value, "name", None)
        for node in program.graph.nodes
        for name, value in zip(argument_names(node.target), node.args, strict=False)
        if name in ("mask", "program") and str(node.target).startswith("sparsa")
    }
    on_host = []
    for spec in program.graph_signature.input_specs:
        for tensors in (program.state_dict, program.constants):
            if isinstance(x := tensors.get(spec.target), Tensor):  # type: ignore[arg-type]
                if (spec.arg.name in descriptions and x.dtype == torch.int64) or x.device != device:
                    on_host.append(spec.target)
                copy = x.detach().cpu()
                tensors[spec.target] = nn.Parameter(copy, False) if isinstance(x, nn.Parameter) else copy  # type: ignore[index]
    program.example_inputs, saved = None, io.BytesIO()
    torch.export.save(program, saved)
    manifest = {"device": str(device), "inputs": forms, "on_host": on_host}
    archive.write(Path(path), archive.Contents(manifest, list(used.values()), saved.getvalue()))


def _buffers_of(model: Any) -> dict[str, Tensor]:
    """Not the fingerprint of a sparse layer, which tracing replaces."""
    buffers = model.named_buffers() if isinstance(model, nn.Module) else ()
    return {name: x for name, x in buffers if name.rpartition(".")[2] != "_fingerprint"}


@contextlib.contextmanager
def _restoring(tensors: Any) -> Iterator[None]:
    """Undoes writes to the dense tensors among these."""
    plain = [x.detach() for x in tree_leaves(tensors) if type(x) is Tensor and x.layout == torch.strided]
    copies = [x.clone() for x in plain]
    yield
    for x, copy in zip(plain, copies, strict=True):
        if not x.allclose(copy, 0, 0, equal_nan=True):
            x.copy_(copy)


class _Exported:
    def __init__(self, module: nn.Module, forms: Sequence[inputs.Form], constants: Sequence[Tensor]) -> None:
        self._module, self._forms, self._indices = module, forms, ConstantIndices(constants)

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != len(self._forms):
            raise TypeError(f"the exported model takes {len(self._forms)} inputs, got {len(arguments)}")
        with torch.no_grad():
            return self._module(tuple(map(inputs.flatten, arguments, self._forms)))


def load_exported(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Callable[..., Any]:
    """The model of a file that `export` wrote, as a function. The file is code: load only those that you trust.

    It runs on `device`: by default the one that it was exported on, or the CPU if there is no such device here.
    """
    manifest, tuned, data = archive.read(Path(path))
    try:
        with torch.inference_mode(False):
            program = torch.export.load(io.BytesIO(data))
    except Exception as error:
        raise ValueError(
            f"cannot load {os.fspath(path)} with torch {torch.__version__}; torch {manifest['torch']} wrote it"
        ) from error
    origin = torch.device(manifest["device"])
    if device is None:
        is_absent = origin.type == "cuda" and origin.index >= torch.cuda.device_count()
        device = "cpu" if is_absent else origin
    target, constants = torch.empty(0, device=device).device, []
    for tensors in (program.state_dict, program.constants):
        for name, x in list(tensors.items()):
            if isinstance(x, Tensor) and name not in manifest["on_host"]:
                with torch.inference_mode(False):
                    constants.append(moved := x.detach().to(target))
                tensors[name] = nn.Parameter(moved, False) if isinstance(x, nn.Parameter) else moved
    module = program.module()
    if target != origin:
        _move_graph(module, origin, target)
    for choice in tuned:
        state().memory.learn(choice)
    return _Exported(module, [tuple(form) for form in manifest["inputs"]], constants)


def _move_graph(module: nn.Module, origin: torch.device, target: torch.device) -> None:
    def move(x: Any) -> Any:
        return target if isinstance(x, torch.device) and x.type == origin.type else x

    for owner in module.modules():
        if isinstance(owner, torch.fx.GraphModule):
            for node in owner.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), move)
            owner.recompile()
