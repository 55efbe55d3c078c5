"""What only the C++ kernel has: its tilings, its ways of sharing work between threads, and its instruction sets."""

import os
import platform
import subprocess
import sys

import pytest
import torch

import sparsa
from sparsa.kernels.attention.cpu import config as rules
from sparsa.kernels.attention.cpu import plan as cpu
from sparsa.kernels.attention.cpu.config import Config
from sparsa.runtime.build.cpp import compiler_available, toolchain
from sparsa.runtime.plan import observed
from tests.attention.checking import check

pytestmark = pytest.mark.skipif(not compiler_available(), reason="needs a C++ compiler")

# Set by `test_narrower_vectors`, which runs this file again with other compiler flags.
DTYPE = getattr(torch, os.environ.get("SPARSA_TEST_DTYPE", "float32"))


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    """Forces the kernel, with all the threads that a test asks for, however small its input."""
    monkeypatch.setattr(cpu, "_MIN_WORK_PER_THREAD", 1)
    with sparsa.backend("cpu"):
        yield


def use_threads(monkeypatch, count):
    """For the kernel alone: PyTorch's own operations crawl on more threads than cores."""
    monkeypatch.setattr(cpu, "thread_count", lambda: count)


def inputs(batch, heads, key_heads, q_len, kv_len, width=40, v_width=24):
    shapes = (heads, q_len, width), (key_heads, kv_len, width), (key_heads, kv_len, v_width)
    return [torch.randn(batch, *shape).to(DTYPE) for shape in shapes]


def ragged_mask(q_len, kv_len):
    """Full tiles, bitmaps, a band and an empty row."""
    kept = torch.rand(q_len, kv_len) < 0.3
    kept[:, 32:128] = True
    kept[q_len // 2] = False
    return sparsa.masks.from_dense(kept) & sparsa.masks.sliding_window(q_len, 200, 20, kv_len=kv_len)


@pytest.mark.parametrize("by_entry", [False, True])
@pytest.mark.parametrize(("height", "heads_per_tile"), [(64, 1), (32, 2), (16, 3), (16, 1), (2, 6)])
@pytest.mark.parametrize("features", ["none", "softmax", "silu"])
def test_every_tiling(monkeypatch, height, heads_per_tile, by_entry, features):
    monkeypatch.setattr(cpu, "_config", lambda *_: Config(height, heads_per_tile, by_entry))
    options = {}
    if features != "none":
        table, coords = torch.randn(6, 9, 136).to(DTYPE) / 8, torch.arange(230)
        options = {
            "activation": features,
            "softcap": 5.0,
            "dropout_p": 0.2,
            "bias": torch.randn(6, 77, 230).to(DTYPE),
            "alibi_slopes": torch.rand(6).to(DTYPE).float() / 64,  # Their gradient passes the range of float16.
            "relative": [sparsa.Relative(table, coords[-77:], coords, -4, 4)],
        }
    check(*inputs(1, 6, 1, 77, 230, 136, 72), ragged_mask(77, 230), **options)


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize(("batch", "key_heads"), [(1, 1), (3, 1), (2, 2)])
@pytest.mark.parametrize("bias_shape", [None, (1, 1, 200, 150), (1, 2, 1, 150), (-1, 1, 200, 1), (1, 1, 1, 150)])
def test_threads_share_the_gradients(monkeypatch, threads, batch, key_heads, bias_shape):
    use_threads(monkeypatch, threads)
    bias = None if bias_shape is None else torch.randn([batch if size < 0 else size for size in bias_shape]).to(DTYPE)
    mask = sparsa.masks.sliding_window(200, 60, 9, kv_len=150)
    check(*inputs(batch, 2, key_heads, 200, 150), mask, bias=bias, return_lse=True)


@pytest.mark.parametrize("q_len", [1, 5])
@pytest.mark.parametrize("options", [{}, {"sinks": True}, {"activation": "relu"}, {"dropout_p": 0.3}], ids=str)
def test_decoding_splits_the_keys(monkeypatch, q_len, options):
    use_threads(monkeypatch, 4)
    splits, key_splits = [], rules.key_splits
    monkeypatch.setattr(rules, "key_splits", observed(lambda *sizes: splits.append(key_splits(*sizes)) or splits[-1]))
    kept = torch.rand(2, 1, q_len, 4000) < 0.5
    kept[0, 0, 0, :3000] = False  # so that some splits of this row are empty, and all of the next
    kept[1, 0, -1] = False
    if "sinks" in options:
        options = {"sinks": torch.randn(3).to(DTYPE) + 6}
    check(*inputs(2, 3, 1, q_len, 4000), sparsa.masks.from_dense(kept), **options)
    assert splits[0] > 1


def test_runs_give_the_same_bits(monkeypatch):
    use_threads(monkeypatch, 3)
    leaves = [x.requires_grad_() for x in (*inputs(2, 4, 2, 300, 300), torch.randn(300, 300))]

    def run():
        out = sparsa.attention(*leaves[:3], "causal", bias=leaves[3])
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    first = run()
    for _ in range(10):
        assert all(map(torch.equal, run(), first))


def test_scattered_entries_are_computed_one_by_one(monkeypatch):
    configs, choose = [], rules.choose_config
    monkeypatch.setattr(rules, "choose_config", lambda *given: configs.append(choose(*given)) or configs[-1])
    q, k, v = inputs(1, 1, 1, 900, 900)
    check(q, k, v, sparsa.SparseCSRTensor.from_dense(torch.rand(900, 900) < 0.004))
    check(q, k, v, sparsa.masks.sliding_window(900, 777))
    assert [config.by_entry for config in configs] == [True, False]


@pytest.mark.skipif("SPARSA_TEST_DTYPE" in os.environ, reason="this is the second run")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize(("architecture", "dtype"), [("haswell", "float32"), ("x86-64", "float16")])
def test_narrower_vectors(architecture, dtype):
    if architecture == "haswell" and "__AVX2__" not in toolchain().macros:
        pytest.skip("needs AVX2")
    settings = {"SPARSA_CXXFLAGS": f"-march={architecture}", "SPARSA_TEST_DTYPE": dtype}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, "-k", "not threads"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
