"""Bad arguments raise before any kernel, and the message holds what was received."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import sparsa
from sparsa import masks
from sparsa.kernels.attention import op

X = torch.zeros(2, 4, 8, 16)
COORDS = torch.arange(8)


def _relative(table_rows=5, q_coords=COORDS, lo=-2, **flags):
    return {"relative": [sparsa.Relative(torch.zeros(table_rows, 16), q_coords, COORDS, lo, 2, **flags)]}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a dense tensor, got list"),
        ({"k": X.to_sparse()}, TypeError, "k must be a dense tensor"),
        ({"q": X[0]}, ValueError, r"\(4, 8, 16\)"),
        ({"k": X[:1]}, ValueError, "batch size"),
        ({"k": X[..., :8]}, ValueError, r"head size.*\(2, 4, 8, 8\)"),
        ({"v": X[:, :, :7]}, ValueError, r"heads and length.*\(2, 4, 7, 16\)"),
        ({"k": X[:, :3], "v": X[:, :3]}, ValueError, "multiple"),
        ({"v": X.half()}, TypeError, "float32, torch.float32 and torch.float16"),
        ({"q": X.int(), "k": X.int(), "v": X.int()}, TypeError, "int32"),
        ({"k": X.to("meta")}, ValueError, "cpu, meta and cpu"),
        (dict.fromkeys("kv", X[:, :, :1].expand(-1, -1, 2**31, -1)), ValueError, r"2\*\*31 - 1"),
        ({"mask": "window"}, ValueError, "'window'"),
        ({"mask": 3}, TypeError, "got int"),
        ({"mask": torch.ones(8, 8, dtype=torch.int64)}, TypeError, "int64"),
        ({"mask": torch.ones(8, 7, dtype=torch.bool)}, ValueError, r"\(8, 7\)"),
        ({"mask": masks.padding([1, 2, 3], 8)}, ValueError, r"\(3, 1, 8, 8\).*\(2, 4, 8, 8\)"),
        ({"scale": float("nan")}, ValueError, "scale.*nan"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p.*1.5"),
        ({"softcap": 0}, ValueError, "softcap.*0"),
        ({"bias": torch.zeros(3, 8, 8)}, ValueError, r"bias.*\(3, 8, 8\)"),
        ({"bias": torch.zeros(8, 8, dtype=torch.bool)}, TypeError, "bias.*bool"),
        ({"bias": torch.zeros(8, 8, device="meta")}, ValueError, "bias is on meta"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"\(4,\) or \(2, 4\), got \(2,\)"),
        ({"sinks": torch.ones(2, 4)}, ValueError, r"sinks.*\(4,\), got \(2, 4\)"),
        ({"activation": "gelu"}, ValueError, "'gelu'"),
        ({"activation": "relu", "return_lse": True}, ValueError, "need the softmax"),
        ({"activation": "relu", "sinks": torch.ones(4)}, ValueError, "need the softmax"),
        ({"relative": _relative()["relative"] * 9}, ValueError, "at most 8 terms, got 9"),
        ({"relative": _relative()["relative"][0]}, TypeError, "list or tuple"),
        (_relative(table_rows=4), ValueError, r"\(5, 16\).*got \(4, 16\)"),
        (_relative(lo=3), ValueError, "lo=3 and hi=2"),
        (_relative(q_coords=COORDS.float()), TypeError, "q_coords must hold integers"),
        (_relative(q_coords=COORDS[:7]), ValueError, r"q_coords.*\(7,\)"),
        (_relative(k_valid=COORDS), TypeError, "k_valid must hold bools"),
    ],
)
def test_bad_arguments(monkeypatch, changes, error, message):
    monkeypatch.delattr(op, "attention"), monkeypatch.delattr(op.plan, "forward")
    with pytest.raises(error, match=message):
        sparsa.attention(**{"q": X, "k": X, "v": X} | changes)


def test_a_mask_for_another_length():
    x = torch.zeros(1, 1, 512, 8)
    for call in (sparsa.attention, F.scaled_dot_product_attention):
        with pytest.raises(ValueError, match=r"1024, 1024.*512 queries"):
            call(x, x, x, masks.causal(1024))


def test_a_forced_back_end_that_cannot_serve():
    with sparsa.backend("hopper"), pytest.raises(ValueError, match="'hopper' cannot serve attention"):
        sparsa.attention(X, X, X)


def test_higher_derivatives_raise_instead_of_giving_zero():
    q = X.clone().requires_grad_()
    (grad,) = torch.autograd.grad(sparsa.attention(q, X, X).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        sparsa.attention(forward_ad.make_dual(X, X), X, X)


def test_an_input_written_before_the_backward_pass():
    k = X.clone()
    out = sparsa.attention(X.clone().requires_grad_(), k, X)
    k += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()
