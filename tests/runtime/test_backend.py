"""A back end that cannot run gives way to one that can."""

import functools
import warnings

import pytest
import torch

import sparsa
from sparsa.runtime import backend
from tests.support.accuracy import assert_accurate


@pytest.fixture
def no_c_compiler(monkeypatch):
    """Triton's driver builds a C module when it is first asked for, and raises this if it cannot."""

    def fail(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(type(pytest.importorskip("triton").runtime.driver), "active", property(fail))
    monkeypatch.setattr(backend, "_triton_obstacle", functools.cache(backend._triton_obstacle.__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(x.message) for x in caught if "C compiler" in str(x.message)]


def test_triton_without_a_c_compiler_is_one_warning(no_c_compiler):
    gpu, obstacles = torch.device("cuda", 0), dict.fromkeys(["hopper", "triton", "cpu"])
    assert [backend.choose_backend("matmul", gpu, None, obstacles) for _ in range(2)] == ["reference"] * 2
    with pytest.raises(ValueError, match=r"'triton' cannot serve matmul: .* C compiler"):
        backend.choose_backend("matmul", gpu, "triton", obstacles)
    (warning,) = no_c_compiler()
    assert "Failed to find C compiler" in warning and "reference" in warning


@pytest.mark.gpu
def test_a_gpu_without_a_c_compiler_still_computes(no_c_compiler):
    pattern = sparsa.Pattern.from_layout(torch.ones(2, 2, device="cuda").tril(), 16)
    x, kept = torch.randn(32, 32, device="cuda") / 4, pattern.to_dense()

    def dense(x):
        return (x @ x.T).masked_fill(~kept, -torch.inf).softmax(-1) @ x

    composed = sparsa.masked_matmul(x, x.T, pattern).softmax(-1) @ x
    for out in composed, sparsa.attention(*[x[None, None]] * 3, pattern, scale=1.0)[0, 0]:
        assert_accurate(out, dense(x.double()), dense(x))
    assert len(no_c_compiler()) == 1
