"""The GPU kernels compile for cards that are not present, and step down until they fit."""

import re
import sys
import warnings

import pytest
import torch

import sparsa
from sparsa import jagged, masks
from sparsa.runtime import backend, gpu_launch
from tests.support.offline import barriers_reused_as_memory, compiling_for, run_uninterpreted

pytest.importorskip("triton")
LENGTH = 2048


def _options(name, q):
    if name is None:
        return {}
    computed = {"softcap": 3.0, "alibi_slopes": torch.ones(8), "sinks": torch.ones(8), "dropout_p": 0.1}
    looked_up = {"bias": torch.zeros(q.shape[2], LENGTH)}
    places = torch.arange(LENGTH)
    terms = [sparsa.Relative(torch.zeros(5, q.shape[3]), places[: q.shape[2]], places, -2, 2)]
    gate, table = torch.zeros(8, LENGTH, requires_grad=True), torch.zeros(8, 32, requires_grad=True)
    if name == "gate":
        return {"score_mod": lambda s, b, h, i, j: s - gate[h, j]}
    if name == "tables":
        return {"score_mod": lambda s, b, h, i, j: (s * gate[h, i]).erf() + table[h, ((i - j) // 8).clamp(0, 31)]}
    return {"computed": computed, "bias": looked_up, "all": computed | looked_up | {"relative": terms}}[name]


def _predicate(q_len):
    """Terms of both sides, a float, a lookup and a value for each entry."""
    ids, table = torch.zeros(LENGTH, dtype=torch.int64), torch.ones(8, 5)
    function = masks.from_function(lambda b, h, i, j: table[h, (i - j) % 5] > ids[j] / 2, (8, q_len, LENGTH))
    return masks.segments(ids[:q_len], kv_ids=ids, causal=True) | function


def _call(dtype, size, mask, features=None, q_len=LENGTH):
    """Forward, and with many queries backward too."""
    q = torch.zeros(1, 8, q_len, size, dtype=getattr(torch, dtype), requires_grad=q_len > 16)
    k = q.new_zeros(1, 1, LENGTH, size)
    if mask == "jagged":
        q = k = jagged.from_lengths(q[0].transpose(0, 1), [48, LENGTH - 48]).transpose(1, 2)
    if mask == "predicate":
        mask = _predicate(q_len)
    if mask == "sinks":
        mask = masks.sliding_window(q_len, 99, kv_len=LENGTH) | masks.global_tokens(q_len, [0], kv_len=LENGTH)
    if mask == "grid":
        mask = masks.neighborhood((4, 8, 64), (4, 4, 8), stride=(4, 4, 8))
    if isinstance(mask, int):
        mask = masks.random_blocks(q_len, 0.1, block_size=mask, kv_len=LENGTH)
    out = sparsa.attention(q, k, k, "causal" if mask == "jagged" else mask, **_options(features, q))
    if out.requires_grad:
        (out.values() if out.is_nested else out).sum().backward()


def build(card, name, cases):
    warnings.filterwarnings("error", "sparsa")
    for case in cases:
        with compiling_for(card, name) as kernels:
            _call(*case)
        assert any(kernel.name.startswith("attn_fwd") for kernel in kernels)
        assert any(kernel.name == "attn_plan_tiles" for kernel in kernels) == (case[2] in ("predicate", "sinks"))
        for kernel in kernels if name == "hopper" else ():
            assert not barriers_reused_as_memory(kernel), kernel.name
            # Triton can repeat an atomic for each register that holds a row's sum. Each group's threads hold two rows.
            assert "gate" not in case or len(re.findall(r"atom\.global[.\w]*\.f32", kernel.asm["ptx"])) in (0, 2, 4)
        assert name != "hopper" or any("setmaxnreg" in kernel.asm["ptx"] for kernel in kernels)


FEW_QUERIES_WITH_A_BIAS = ("float16", 128, None, "bias", 4)


@pytest.mark.parametrize(
    ("card", "name", "cases"),
    [
        ("sm_75", "triton", [("float16", 32, "causal", None, 16 + 1), ("float16", 256, None, None, 1)]),
        ("sm_86", "triton", [FEW_QUERIES_WITH_A_BIAS, ("float16", 256, "causal"), ("bfloat16", 32, 16, "all")]),
        ("sm_120", "triton", [FEW_QUERIES_WITH_A_BIAS, ("float32", 256, "causal")]),
        ("gfx942", "triton", [("bfloat16", 128, None, None, 1), ("bfloat16", 128, "causal")]),
        ("sm_90", "triton", [("bfloat16", 64, 32), ("float16", 96, "causal", "computed")]),
        ("sm_90", "hopper", [("bfloat16", 128, "causal", "computed"), ("float16", 64, 64)]),
        ("sm_90", "hopper", [("bfloat16", 64, "jagged"), ("bfloat16", 128, 64)]),
        ("sm_90", "hopper", [("bfloat16", 64, "predicate"), ("bfloat16", 96, "grid"), ("bfloat16", 256, "causal")]),
        ("sm_90", "triton", [("bfloat16", 128, "predicate"), ("bfloat16", 128, "sinks", None, 2)]),
        ("sm_90", "hopper", [("bfloat16", 64, "causal", "gate"), ("bfloat16", 64, 64, "tables")]),
    ],
)
def test_kernels_compile(card, name, cases):
    run_uninterpreted(build, card, name, cases)


def _build_indexed():
    def step(heads, key_heads, size, v_size=None, mask=None):
        q, k = (torch.zeros(shape, dtype=torch.float16) for shape in ((2, heads, 1, size), (9, key_heads, 16, size)))
        v, table = k.clone() if v_size is None else k[..., :v_size], torch.zeros(2, LENGTH // 16, dtype=torch.int32)
        sparsa.attention(q, k, v, mask, kv_lengths=table[:, 0], page_table=table)

    for card in "sm_86", "gfx942":
        with compiling_for(card) as kernels:
            step(128, 1, 576, 512)
        assert [kernel.name for kernel in kernels] == ["attn_rows_fwd", "attn_rows_merge"]
    with compiling_for("sm_90") as kernels:
        step(32, 8, 128, mask=_predicate(1)[0])
        for size in 1, 64:
            _call("bfloat16", 64, masks.selected(torch.zeros(LENGTH, 8).int(), LENGTH, block_size=size))
    names = "list_tiles list_chosen rows_fwd rows_merge rows_bwd blocks_fwd blocks_merge blocks_bwd deltas"
    assert {kernel.name for kernel in kernels} == {f"attn_{name}" for name in names.split()}
    assert all("cp.async" in kernel.asm["ptx"] for kernel in kernels if kernel.name == "attn_rows_fwd")


def test_the_kernels_of_caches_and_selections_compile():
    run_uninterpreted(_build_indexed)


def _fail_in_gluon():
    sys.modules["sparsa.kernels.attention.hopper.launches"] = None
    with compiling_for("sm_90", "hopper") as kernels, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (64, 128):
            _call("float16", size, None, None, 16 + 1)
    assert sum("Gluon failed" in str(warning.message) for warning in caught) == 1
    assert "attn_fwd" in {kernel.name for kernel in kernels} and backend._hopper_failure


def test_a_gluon_failure_warns_once_and_the_portable_kernels_serve():
    run_uninterpreted(_fail_in_gluon)


def _fail_while_planning():
    from sparsa.kernels.attention.triton import demands

    with compiling_for("sm_90", "hopper"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(demands, "listed_schedule", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            _call("float16", 64, 64)
    assert backend._hopper_failure is None


def test_any_other_failure_while_planning_fails_only_that_call():
    run_uninterpreted(_fail_while_planning)


def test_smaller_tiles_give_the_same_results(setup, monkeypatch):
    """A card that only the smallest tiles fit."""
    if setup.target.backend != "triton":
        pytest.skip("only these kernels step down")
    from sparsa.kernels.attention.triton import plan
    from tests.attention.checking import check

    def launch(kernel, programs, *arguments, **options):
        if max(arguments[-3].height, arguments[-3].width * arguments[-3].gather, arguments[-3].packed) > 16:
            raise gpu_launch.CannotLaunch("too large")
        gpu_launch.launch(kernel, programs, *arguments, **options)

    monkeypatch.setattr(plan, "launch", launch)
    check(*setup.inputs(40, 50), masks.sliding_window(40, 9, kv_len=50) | masks.global_tokens(40, [0], kv_len=50))
    check(*setup.inputs(5, 50, heads=4, key_heads=1), "causal")
