"""`score_mod` in compiled and exported graphs, and under `torch.func`."""

import pytest
import torch
import torch.nn.functional as F

import sparsa


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.table = (torch.nn.Parameter(torch.randn(2, size)) for size in (64, 8))
        self.factor = 0.5

    def forward(self, q, k):
        shift = k.shape[2] - q.shape[2]

        def fn(s, b, h, i, j):
            near = self.table[h, ((i + shift - j) // 2).clamp(0, 7)]
            return s * self.factor + F.logsigmoid(self.gate[h, j]) + near.to(s.dtype)

        return sparsa.attention(q, k, k, "causal", score_mod=fn)


def _inputs(q_len, kv_len, device):
    return [torch.randn(2, 2, length, 32, device=device, requires_grad=True) for length in (q_len, kv_len)]


def _results(function, model, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.square().sum(), [*inputs, *model.parameters()])


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic, device):
    torch.compiler.reset()
    model = Model().to(device)
    compiled = torch.compile(
        model,
        fullgraph=True,
        dynamic=dynamic,
        backend="inductor" if device.type == "cuda" and not dynamic else "aot_eager",
    )
    inputs = _inputs(20, 30, device)
    torch.testing.assert_close(_results(compiled, model, inputs), _results(model, model, inputs))
    model.gate.data.normal_()
    inputs = _inputs(25, 41, device) if dynamic else inputs
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(_results(compiled, model, inputs), _results(model, model, inputs))
    if dynamic:
        model.factor = 2.0
        torch.testing.assert_close(_results(compiled, model, inputs), _results(model, model, inputs))


def test_exported(device, tmp_path):
    model, inputs = Model().to(device), _inputs(20, 30, device)
    torch.export.save(torch.export.export(model, tuple(inputs)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert "scored_attention" in loaded.code
    torch.testing.assert_close(_results(loaded, loaded, inputs), _results(model, model, inputs))
    inputs = tuple(x.detach() for x in inputs)
    sparsa.export(model, inputs, tmp_path / "model.sparsa", dynamic_shapes=({}, {2: torch.export.Dim("keys", max=60)}))
    inputs = inputs[0], torch.randn(2, 2, 47, 32, device=device)
    torch.testing.assert_close(sparsa.load_exported(tmp_path / "model.sparsa")(*inputs), model(*inputs))


class Filling(torch.nn.Module):
    def forward(self, q, slopes):
        def fn(s, b, h, i, j):
            return torch.where(i + j == 3, torch.finfo(s.dtype).min, s)

        return sparsa.attention(q, q, q, alibi_slopes=slopes, score_mod=fn)


def test_a_function_reads_its_scores_dtype_when_compiled(device):
    inputs = torch.randn(3, 2, 20, 32, device=device), torch.rand(2, device=device)
    compiled = torch.compile(Filling(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), Filling()(*inputs))


def test_exported_with_unbounded_sizes(device):
    q, slopes = torch.randn(3, 2, 20, 32, device=device), torch.rand(2, device=device)
    sizes = {0: torch.export.Dim("batch"), 2: torch.export.Dim("tokens")}
    exported = torch.export.export(Filling(), (q, slopes), dynamic_shapes=(sizes, {})).module()
    q = torch.randn(2, 2, 33, 32, device=device)
    torch.testing.assert_close(exported(q, slopes), Filling()(q, slopes))


def test_gradients_of_each_sample(device):
    q, gates = torch.randn(3, 1, 2, 20, 32, device=device), torch.randn(3, 2, 20, device=device)

    def loss(gate, q):
        return sparsa.attention(q, q, q, score_mod=lambda s, b, h, i, j: s * gate[h, j]).square().sum()

    expected = [
        torch.autograd.grad(loss(gate, x), gate)[0] for gate, x in zip(gates.clone().requires_grad_(), q, strict=True)
    ]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(gates, q), torch.stack(expected))


def test_a_backward_that_is_ignored_warns():
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad)

    q = _inputs(4, 4, "cpu")[0]
    with pytest.warns(UserWarning, match="are ignored"):
        sparsa.attention(q, q, q, score_mod=lambda s, b, h, i, j: Straight.apply(s))
