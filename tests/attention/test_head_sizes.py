"""Every head size, on each way that a back end has of serving it."""

import pytest
import torch

import sparsa
from sparsa import masks
from tests.attention.checking import Setup, check

# One of each shape of the Hopper kernels, most of which pad.
SIZES = [(8, 8), (40, 24), (72, 96), (96, 96), (120, 120), (64, 128), (160, 160), (192, 128), (192, 192), (248, 256)]
WIDE = [(512, 512), (576, 512)]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def _half(target, size):
    return Setup(target, torch.float16 if target.interpreted else torch.bfloat16, size)


def _on_gpu(target):
    if target.device.type != "cuda" or target.backend == "reference":
        pytest.skip("only the GPU's kernels have this")


@pytest.mark.parametrize(("keys", "values"), SIZES + WIDE)
def test_sizes(target, keys, values):
    if target.backend == "reference" or (target.interpreted and (keys, values) not in (SIZES[2], WIDE[1])):
        pytest.skip("it has no code of its own for this size")
    setup = _half(target, keys)
    length = setup.size(70, interpreted=40, gpu=1500)
    mask = masks.documents([length // 7, 1, length - length // 7 - 1], causal=True, device=setup.device)
    check(*setup.inputs(length, batch=2, heads=2, key_heads=1, v_width=values), mask, return_lse=True)


@pytest.mark.parametrize(("keys", "values"), SIZES[:6])
def test_sizes_in_the_fused_backward_kernel(target, keys, values, rows_taken_for):
    if target.backend != "hopper":
        pytest.skip("needs compute capability 9.0")
    rows_taken_for("long")
    mask = masks.sliding_window(1000, 900, 50, kv_len=1300) | masks.global_tokens(1000, [400], kv_len=1300)
    check(*_half(target, keys).inputs(1000, 1300, heads=4, key_heads=2, v_width=values), mask, return_lse=True)


@pytest.mark.parametrize(("keys", "values"), [(96, 96), (192, 128), (192, 192), (256, 256)])
def test_sizes_with_blocks_of_64(target, keys, values):
    _on_gpu(target)
    mask = masks.random_blocks(1000, 0.3, block_size=64, kv_len=2500, device=target.device)
    check(*_half(target, keys).inputs(1000, 2500, v_width=values), mask)


@pytest.mark.parametrize(("keys", "values"), WIDE)
def test_decoding_with_wide_heads(target, keys, values):
    setup = _half(target, keys)
    check(*setup.inputs(2, setup.size(50, gpu=3000), heads=16, key_heads=1, v_width=values), "causal")


@pytest.mark.parametrize(("size", "rows"), [(64, "long"), (96, "long"), (128, "medium"), (256, "long")])
def test_features_in_each_kernel(target, size, rows, rows_taken_for):
    rows_taken_for(rows)
    _on_gpu(target)
    inputs, sinks = _half(target, size).inputs(700, 900, heads=4, key_heads=2), torch.randn(4, device=target.device)
    check(*inputs, "causal", softcap=5.0, dropout_p=0.2, sinks=sinks, out_scale=0.5)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("kind", ["window", "blocks", "segments"])
def test_a_deterministic_backward_pass_repeats_its_bits(target, size, kind, deterministic, rows_taken_for):
    _on_gpu(target)
    rows_taken_for("long")
    device, length = target.device, 3000
    mask = {
        "window": lambda: masks.sliding_window(length, 700, 90, device=device),
        "blocks": lambda: masks.random_blocks(length, 0.3, block_size=64, device=device),
        "segments": lambda: masks.segments(torch.randint(-1, 9, (length,), device=device).sort().values, causal=True),
    }[kind]()
    inputs = _half(target, size).inputs(length, heads=4, key_heads=2)
    first = check(*inputs, mask, grad_out=inputs[0])
    leaves = [x.requires_grad_() for x in inputs]
    for _ in range(20):
        again = torch.autograd.grad(sparsa.attention(*leaves, mask), leaves, inputs[0])
        assert all(torch.equal(grad, first[f"grad of {name}"]) for name, grad in zip("qkv", again, strict=True))
