"""`segments`, `ranges` and layouts that the host does not read; and any description as one predicate."""

import copy
import io
import random
from pathlib import Path

import pytest
import torch

from sparsa import masks
from sparsa.masks import Mask, saving
from sparsa.masks.blocks import unread_layout
from sparsa.support import covering, formulas
from sparsa.support.lowering import lowered, planned_grain, plans_on_device
from sparsa.support.support import Support
from tests.attention.checking import Setup, check
from tests.masks.checks import assert_lowered, assert_mask
from tests.masks.random_supports import random_case

FIXTURE = Path(__file__).parents[1] / "fixtures" / "masks_v2.pt"


def dense_segments(ids, kv_ids=None, causal=False):
    rows, columns = ids.cpu().long()[..., None], (ids if kv_ids is None else kv_ids).cpu().long()[..., None, :]
    kept = (rows == columns) & (rows >= 0)
    kept = kept.tril(kept.shape[-1] - kept.shape[-2]) if causal else kept
    return kept[:, None] if ids.dim() == 2 else kept


def dense_ranges(starts, stops, kv_len):
    j = torch.arange(kv_len)
    return ((starts.cpu().long()[..., None] <= j) & (j < stops.cpu().long()[..., None])).any(-2)


def _drawn(choices, shape, dtype, device):
    """With the dtype's extremes, and odd strides."""
    values = torch.tensor([*choices, torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    return values[torch.randint(len(values), shape[::-1])].to(device).permute(*reversed(range(len(shape))))


@pytest.mark.parametrize("seed", range(8))
def test_segments(device, seed):
    rng, batch = random.Random(seed), [(), (3,), (1,)][seed % 3]
    dtypes = [rng.choice([torch.int64, torch.int32, torch.int8]) for _ in range(2)]
    ids = _drawn([0, 1, 5, -1], (*batch, 90), dtypes[0], device)
    kv_ids = _drawn([0, 5, 7, -1], (*batch, rng.choice([1, 70, 150])), dtypes[1], device) if seed >= 4 else None
    if seed % 4 == 0:
        ids = ids.sort().values
    expected, mask = dense_segments(ids, kv_ids, seed % 2), masks.segments(ids, kv_ids=kv_ids, causal=seed % 2 == 1)
    ids.zero_()
    assert mask.device == ids.device
    assert_mask(mask, expected)
    assert_lowered(mask, expected)
    assert_lowered(~mask.mT, ~expected.mT)


def test_ids_keep_all_their_bits():
    ids = [2**32, 0, 2**33, 2**32]
    assert_mask(masks.segments(ids), dense_segments(torch.tensor(ids)))


@pytest.mark.parametrize(("lead", "count"), [((), 1), ((2, 3), 3), ((1,), 16), ((2,), 17), ((), 32), ((), 0)])
def test_ranges(device, lead, count):
    starts = _drawn(range(-9, 110), (*lead, 45, count), torch.int64 if count % 2 else torch.int32, device)
    stops = torch.where(torch.rand(starts.shape, device=device) < 0.1 / max(count, 1), 2**40, starts.long() % 100 + 3)
    stops = stops.masked_fill(starts < -9, -5) if count > 3 else stops
    expected, mask = dense_ranges(starts, stops, 101), masks.ranges(starts, stops, 101)
    starts.zero_(), stops.zero_()
    assert_mask(mask, expected)
    if count:
        assert_lowered(mask, expected)
    if lead:
        assert_mask(mask[-1].mT, expected[-1].mT)


def test_no_tokens(device):
    ids = torch.zeros(2, 5, dtype=torch.int64, device=device)
    for rows, columns in (ids[:0], ids[:0]), (ids[:, :0], ids), (ids[0], ids[0, :0]):
        assert_mask(masks.segments(rows, kv_ids=columns), dense_segments(rows, columns))
    assert masks.ranges(ids, ids, 0).shape == (2, 0) and masks.ranges(ids[:0], ids[:0], 4).shape == (0, 4)


IDS = torch.zeros(2, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("error", "text", "build"),
    [
        (TypeError, "ids must hold integers, got torch.float32", lambda: masks.segments(IDS.float())),
        (TypeError, "kv_ids must hold integers", lambda: masks.segments(IDS, kv_ids=IDS.bool())),
        (TypeError, "integers", lambda: masks.segments([0.5])),
        (TypeError, "dense tensor", lambda: masks.segments(IDS.to_sparse())),
        (TypeError, "causal must be", lambda: masks.segments(IDS, causal=1)),
        (ValueError, r"1 or 2 dimensions, got shape \(1, 2, 4\)", lambda: masks.segments(IDS[None])),
        (ValueError, r"\(2, 4\) and \(1, 4\)", lambda: masks.segments(IDS, kv_ids=IDS[:1])),
        (ValueError, r"\(2, 4\) and \(4,\)", lambda: masks.segments(IDS, kv_ids=IDS[0])),
        (ValueError, "equal length", lambda: masks.segments([[0, 1], [2]])),
        (ValueError, r"\(2, 4\) and \(2, 3\)", lambda: masks.ranges(IDS, IDS[:, :3], 5)),
        (ValueError, r"\(4,\) and \(4,\)", lambda: masks.ranges(IDS[0], IDS[0], 5)),
        (ValueError, "kv_len must lie between 0 and 2147483647, got -1", lambda: masks.ranges(IDS, IDS, -1)),
        (TypeError, "stops must hold integers", lambda: masks.ranges(IDS, IDS.double(), 5)),
    ],
)
def test_bad_arguments(error, text, build):
    with pytest.raises(error, match=text):
        build()


def test_attention(target):
    ids = _drawn([0, 3, -1], (2, 70), torch.int64, target.device).sort().values
    starts = _drawn(range(-9, 80), (70, 2), torch.int32, target.device)
    mask = masks.segments(ids, causal=True) | masks.ranges(starts, starts + 5, 70)
    check(*Setup(target, target.dtypes[0], 64).inputs(70, batch=2), mask)


@pytest.mark.parametrize("seed", range(40))
def test_any_description_is_a_predicate(device, seed):
    support, dense = random_case(random.Random(seed))
    if dense.numel() and formulas.size_of(support.rule)[0] < 400:
        ids = torch.zeros(max(dense.shape[-2:]), dtype=torch.int32, device=device)
        everything = masks.segments(ids[: dense.shape[-2]], kv_ids=ids[: dense.shape[-1]])
        assert_lowered(everything & Mask._of(support, everything.device), dense)


@pytest.mark.parametrize("lead", [(), (2, 3)])
def test_layouts(device, lead):
    layout = (torch.rand(*lead, 4, 3, device=device) < 0.5).mT
    expected = layout.repeat_interleave(64, -1).repeat_interleave(64, -2)[..., :130, :200]
    built = (
        Mask._of(unread_layout(layout, 64, (130, 200)), layout.device),
        masks.from_layout(layout, 64, shape=(130, 200)),
    )
    listed = Mask._of(Support.of(covering.never_waiting(built[0].pattern)), layout.device)
    layout.fill_(True)
    assert_mask(built[1], expected)
    assert plans_on_device(built[1]._support) == layout.is_cuda
    for mask in built[0], listed:
        assert_mask(mask, expected)
        assert_lowered(mask, expected)
        assert planned_grain(mask._support) == 64


def test_what_follows_from_the_model_is_planned_once_on_the_host():
    static = masks.longformer(99, 5, [0, 50]), masks.bigbird(512), masks.neighborhood((9, 9), 3), masks.prefix_lm(99, 9)
    assert not any(plans_on_device(mask._support) for mask in static)
    assert_lowered(masks.prefix_lm(99, [9, 40]))
    assert_lowered(masks.documents([40, 59]) & static[0])


def test_too_many_parts_are_left_to_the_host():
    ids = torch.arange(20)
    mask = masks.segments(ids)
    for shift in range(1, 40):
        mask |= masks.segments(ids, kv_ids=ids - 2 * shift)
    assert not plans_on_device(mask._support)
    assert_mask(mask, (ids[:, None] <= ids) & ((ids - ids[:, None]) % 2 == 0))


def test_decoding_with_sinks_needs_no_tensor_and_one_expression():
    found = set()
    for length in 5, 16, 17, 1025, 3000:
        mask = masks.sliding_window(1, 1023, kv_len=length) | masks.global_tokens(1, [0, 1, 2, 3], kv_len=length)
        assert_lowered(mask, (torch.arange(length) < 4) | (torch.arange(length)[None] >= length - 1024))
        predicate = lowered(mask._support, mask.device).predicate
        found.add((predicate.expression, predicate.tensors))
    assert len(found) == 1 and not predicate.tensors


def held_samples(device="cpu"):
    """Masks that hold tensors, with their dense forms. The fixture was saved from these."""
    ids, lengths = torch.tensor([[0, 0, -1, 7, 0, 7], [3, 3, 3, 4, 4, 2**40]]), torch.tensor([2, -1, 3])
    starts, j = torch.arange(6 * 17).view(6, 17) * 7 % 23 - 9, torch.arange(6)
    packed = dense_segments(torch.tensor([0, 0, 1, 1, 1, -1]), causal=True)
    documents = masks.documents(lengths, True, q_len=6, check=False, device=device)
    return [
        (masks.segments(ids, causal=True, device=device), dense_segments(ids, causal=True)),
        (
            masks.ranges(starts, starts + 1, 6, device=device) & ~documents,
            dense_ranges(starts, starts + 1, 6) & ~packed,
        ),
        (documents & masks.from_dense(j[:, None] != j + 1, block_size=4), packed & (j[:, None] != j + 1)),
    ]


def test_saving_copying_and_moving(device):
    for mask, expected in held_samples(device):
        file = io.BytesIO()
        torch.save(mask, file)
        for place in None, "cpu":
            file.seek(0)
            loaded = torch.load(file, map_location=place, weights_only=True)
            assert loaded.device.type == (place or device.type) and loaded._support.rule.holds_tensors
            assert_mask(loaded, expected)
        rebuilt = Mask._of_tensors([x.clone() for x in mask._tensors], mask.shape, mask.block_size)
        for other in copy.deepcopy(mask), mask.cpu().to(device), rebuilt:
            assert_mask(other, expected)
    assert saving.saved(masks.causal(3)._support, torch.device("cpu"))["version"] == 1


def test_version_2_loads():
    for mask, (_, expected) in zip(torch.load(FIXTURE, weights_only=True), held_samples(), strict=True):
        assert_mask(mask, expected)


def test_a_damaged_file_is_refused_or_gives_a_mask():
    rng, refused = random.Random(0), 0
    for mask, _ in held_samples():
        state = saving.saved(mask._support, mask.device)
        with pytest.raises(ValueError, match="no data"):
            Mask({**state, "tensors": state["tensors"][:-4]})
        for name in ["rule", "tensors"] * 25:
            damaged = state[name].clone()
            damaged[rng.randrange(len(damaged))] = rng.choice([-1, 0, 1, 2, 5, 2**31 - 1])
            try:
                loaded = Mask({**state, name: damaged})
            except ValueError:
                refused += 1
            else:
                assert loaded.to_dense().shape == mask.shape
    assert refused > 20
