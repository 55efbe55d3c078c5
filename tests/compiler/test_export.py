import importlib
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import sparsa
from sparsa import masks
from sparsa.pattern import pattern as pattern_module
from tests.compiler.test_passes import Block, operators_run
from tests.tensor.examples import example

FIXTURES = Path(__file__).parents[1] / "fixtures"


def _inputs(length, device="cpu"):
    return torch.randn(2, length, 32, device=device), masks.documents([length - 9, 9], causal=True, device=device)


def test_a_fused_model_runs_at_any_length_on_any_device(device, tmp_path):
    model, path = Block(device).eval(), tmp_path / "block.sparsa"
    sparsa.export(model, _inputs(50, device), path, {"x": {1: Dim("length", max=4096)}})
    loaded = sparsa.load_exported(path)
    irregular = torch.randn(2, 33, 32, device=device), masks.from_dense(torch.rand(33, 33, device=device) < 0.4)
    for inputs in (_inputs(50, device), _inputs(131, device), irregular):
        torch.testing.assert_close(loaded(*inputs), model(*inputs))
    assert operators_run(loaded, *inputs) == {"stacked_matmul": 1, "attention": 1, "sparse_matmul": 2}
    assert next(model.parameters()).device.type == device.type
    for other in ("cpu", "cuda") if torch.cuda.is_available() else ():
        inputs = _inputs(40, other)
        torch.testing.assert_close(sparsa.load_exported(path, device=other)(*inputs), model.to(other)(*inputs))


class Holder(torch.nn.Module):
    """Sparse state of every kind."""

    def __init__(self):
        super().__init__()
        self.register_buffer("graph", example(size=(20, 20), block_size=1, dtype=torch.float32).sparse)
        self.register_buffer("window", masks.sliding_window(20, 3) | masks.from_dense(torch.rand(20, 20) < 0.1))
        self.weight = torch.nn.Parameter(example(size=(8, 8), dtype=torch.float32).sparse)

    def forward(self, x):
        x = F.relu(F.linear(self.graph.softmax(-1) @ x, self.weight))[None, None]
        return F.scaled_dot_product_attention(x, x, x, self.window), sparsa.attention(x, x, x, masks.causal(20))


def test_sparse_state_is_checked_once_and_keeps_its_tables(device, tmp_path, monkeypatch):
    model, x = Holder().to(device), torch.randn(20, 8, device=device)
    sparsa.export(model, x, tmp_path / "model")
    loaded = sparsa.load_exported(tmp_path / "model")
    torch.testing.assert_close(loaded(x), model(x))
    assert isinstance(model.graph, sparsa.SparseCSRTensor) and "graph" in model.state_dict()
    monkeypatch.setattr(pattern_module.Pattern, "_wrap", None)
    torch.testing.assert_close(loaded(x * 2)[0], loaded(x * 2)[0])


@pytest.mark.parametrize("block_size", [1, 4])
def test_sparse_inputs_may_bring_any_pattern(block_size, tmp_path):
    def function(s, x, pattern):
        return s @ x + sparsa.masked_matmul(x, x.mT, pattern).softmax(-1) @ x

    def inputs(density):
        s = example(size=(12, 12), block_size=block_size, density=density).sparse
        return s, torch.randn(12, 5, dtype=s.dtype), s.pattern

    sparsa.export(function, inputs(0.4), tmp_path / "model")
    loaded = sparsa.load_exported(tmp_path / "model")
    for arguments in (inputs(0.2), inputs(0.9), inputs(0)):
        torch.testing.assert_close(loaded(*arguments), function(*arguments))
    with pytest.raises(ValueError, match="blocks of 8"):
        loaded(arguments[0].reblock(8), *arguments[1:])


def test_a_fresh_process_needs_neither_source_nor_tuning(tmp_path, empty_store):
    model, inputs = Block().eval(), _inputs(70)
    with sparsa.tune(progress=False):
        sparsa.export(model, inputs, tmp_path / "model")
    torch.save((inputs, model(*inputs).detach()), tmp_path / "case")
    assert not subprocess.call([sys.executable, "-m", "sparsa", "cache", "clear", "--tuning"])
    code = (
        f"import os, torch; os.environ['SPARSA_REQUIRE_TUNED'] = '1'; torch.set_num_threads({torch.get_num_threads()});"
        "import sparsa; inputs, expected = torch.load('case');"
        "torch.testing.assert_close(sparsa.load_exported('model')(*inputs), expected)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_first_format_opens():
    """Its tuned choices are of another kernel version, so the rules serve."""
    inputs, expected = torch.load(FIXTURES / "export_v1_case.pt")
    torch.testing.assert_close(sparsa.load_exported(FIXTURES / "export_v1.sparsa")(*inputs), expected)


def test_released_schemas_only_grow():
    importlib.import_module("sparsa.compiler.passes")  # It defines the fused operators.
    now = {x.removeprefix("sparsa::") for x in torch._C._dispatch_get_all_op_names() if x.startswith("sparsa::")}
    listed = json.loads((FIXTURES / "operator_schemas.json").read_text())
    assert now == set(listed), "list each new operator, as an export may hold it"
    for name, released in listed.items():
        packet, _, overload = name.partition(".")
        schema = getattr(getattr(torch.ops.sparsa, packet), overload or "default")._schema
        assert schema.is_backward_compatible_with(torch._C.parse_schema(released)), name


def test_a_damaged_file_is_a_clear_error(tmp_path):
    data, path = (FIXTURES / "export_v1.sparsa").read_bytes(), tmp_path / "broken"
    middle = len(data) // 2
    for broken in (b"", data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]):
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="broken: it is damaged"):
            sparsa.load_exported(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", '{"format": "sparsa export", "version": 2}')
    with pytest.raises(ValueError, match="format 1, got 2"):
        sparsa.load_exported(path)


def test_a_failed_export_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(TypeError, match="dense"):
        sparsa.export(lambda s: s * 2, (example().sparse,), path)
    with pytest.raises(ValueError, match="'y'"):
        sparsa.export(lambda x: x * 2, torch.ones(2), path, {"y": None})
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 1


@pytest.mark.filterwarnings("error:the model assigns")
@pytest.mark.parametrize("holder", ["attribute", "closure"])
@pytest.mark.parametrize("fuses", [False, True])
def test_a_constant_mask(holder, fuses, tmp_path):
    block, x = Block().eval(), torch.randn(1, 20, 32)
    model, mask = torch.nn.Module(), masks.sliding_window(20, 5)
    model.block, model.mask = block, masks.sliding_window(20, 5)

    def forward(x):
        own = model.mask if holder == "attribute" else mask
        return block(x, own) if fuses else sparsa.attention(x[None], x[None], x[None], own)

    model.forward = forward
    sparsa.export(model if holder == "attribute" else forward, x, tmp_path / "model")
    torch.testing.assert_close(sparsa.load_exported(tmp_path / "model")(x), forward(x))
