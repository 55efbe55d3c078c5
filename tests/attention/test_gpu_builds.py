"""The GPU kernels compile for cards that are not present, within their shared memory."""

import pytest
import torch

from sparsa.kernels.attention import gpu, hopper
from sparsa.kernels.attention.problem import Bias, Gradients, Problem, RelativeTerms, Scoring
from sparsa.masks import random_blocks
from sparsa.support.support import Support
from sparsa.runtime import backend
from tests.support.offline import barriers_reused_as_memory, compiling_for, run_uninterpreted

pytest.importorskip("triton")
_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # consumer cards have less than an A100


def _scoring(features, length):
    options = {}
    if features:
        options = {"softcap": 3.0, "alibi_slopes": torch.ones(1, 2), "sinks": torch.ones(2)}
        options |= {"dropout_p": 0.1, "seed": torch.ones(2, dtype=torch.long)}
    if features == "looked up":
        coordinates = torch.zeros(1, 1, length, dtype=torch.int32)
        terms = RelativeTerms(torch.zeros(1, 2, length, 5), coordinates, coordinates, torch.zeros(1, 3).int())
        options |= {"bias": Bias(torch.zeros(1, 1, length, length)), "relative": terms}
    return Scoring(0.1, **options)


def build(capability, name, dtype, size, block_size, features, q_len=2048):
    q, k = (torch.zeros(1, 2, length, size, dtype=getattr(torch, dtype)) for length in (q_len, 2048))
    support = Support.of_band(q_len, 2048, -q_len, 2048 - q_len)
    if block_size:
        support = Support.of(random_blocks(2048, 0.1, block_size=block_size).pattern)
    problem = Problem(q, k, k, support, (1, 1), _scoring(features, 2048))
    module, lse = {"gpu": gpu, "hopper": hopper}[name], torch.zeros(q.shape[:3])
    with compiling_for(capability) as kernels:
        module.forward(problem, q, lse)
        if q_len > 1:
            module.backward(problem, q, lse, q, None, Gradients(q, k, k))
    assert backend._hopper_failure is None, backend._hopper_failure
    assert len(kernels) >= (3 if q_len > 1 else 1)
    for kernel in kernels:
        assert kernel.metadata.shared <= _SHARED_BYTES[capability], (kernel.name, kernel.metadata.shared)
        assert not barriers_reused_as_memory(kernel), kernel.name
    assert name == "gpu" or "setmaxnreg" in kernels[0].asm["ptx"]


def build_all(capability, name, cases):
    for case in cases:
        build(capability, name, *case)


@pytest.mark.parametrize(
    ("capability", "name", "cases"),
    [
        (80, "gpu", [("bfloat16", 128, 0, None), ("float16", 256, 0, None), ("bfloat16", 128, 0, None, 1)]),
        (80, "gpu", [("float32", 256, 0, None), ("bfloat16", 32, 16, "looked up")]),
        (90, "gpu", [("bfloat16", 64, 32, None), ("float16", 96, 0, "computed")]),
        (90, "hopper", [("bfloat16", 128, 0, "computed"), ("float16", 64, 64, None)]),
        (90, "hopper", [("bfloat16", 64, 0, None), ("bfloat16", 128, 64, None)]),
    ],
)
def test_kernels_compile(capability, name, cases):
    run_uninterpreted(build_all, capability, name, cases)


def test_a_gluon_failure_warns_once_and_the_portable_kernels_serve(monkeypatch):
    def broken():
        raise ImportError("no Gluon in this release")

    monkeypatch.setattr(hopper, "_launches", broken)
    monkeypatch.setattr(backend, "_hopper_failure", None)
    q = torch.randn(1, 1, 130, 64, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "cpu")
    problem = Problem(q, q, q, Support.everything(130, 130), (1, 1), Scoring(0.125))
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    with pytest.warns(RuntimeWarning, match="no Gluon in this release") as caught:
        hopper.forward(problem, out, lse)
        hopper.forward(problem, out, lse)
    assert sum("Gluon" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q), atol=2e-3, rtol=2e-3)
