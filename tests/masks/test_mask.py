"""What a `Mask` does as a tensor."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

from sparsa import masks
from sparsa.masks import Mask, picture
from sparsa.pattern import Pattern
from tests.masks.checks import assert_mask
from tests.masks.random_supports import dense_documents, grid

FIXTURE = Path(__file__).parents[1] / "fixtures" / "masks_v1.pt"


def samples(device="cpu"):
    """A description, blocks, and both at once; each differs from one leading entry to the next."""
    described = masks.padding([70, 20], 70, device=device) & masks.vertical_slash(70, [[1], [2], [50]], [0, 9])
    blocks = masks.from_dense(torch.rand(2, 3, 70, 70, device=device) < 0.3, block_size=16)
    return described, blocks, blocks[0] & described


def test_logic(device):
    for first in samples(device):
        a = first.to_dense()
        for negate in Mask.__invert__, torch.logical_not, torch.bitwise_not:
            assert_mask(negate(first), ~a)
        for second in (*samples(device), masks.causal(70)):
            b = second.to_dense().to(device)
            assert (second & first).device == (second | first).device == first.device
            assert_mask(first & second, a & b)
            assert_mask(second | first, a | b)
        assert_mask(torch.logical_and(first, ~first), a & ~a)
        assert_mask(first.logical_or(first.mT), a | a.mT)


@pytest.mark.parametrize("shape", [(70,), (2, 1, 1, 70), (70, 1), (3, 70, 70), ()])
def test_logic_with_dense_tensors(device, shape):
    mask, dense = masks.causal(70, device=device), torch.rand(shape, device=device) < 0.5
    assert_mask(mask & dense, mask.to_dense() & dense)
    assert_mask(dense | mask, mask.to_dense() | dense)


def test_augmented_assignment_leaves_the_old_mask():
    mask = old = masks.causal(9)
    mask &= masks.sliding_window(9, 2, 2)
    mask |= masks.global_tokens(9, [0])
    assert torch.equal(mask, masks.sliding_window(9, 2) | masks.global_tokens(9, [0]))
    assert_mask(old, torch.ones(9, 9, dtype=torch.bool).tril())


def test_operands_that_do_not_fit():
    mask = masks.causal(8)
    with pytest.raises(ValueError, match=r"\(8, 8\) and \(9, 9\)"):
        mask & masks.causal(9)
    with pytest.raises(ValueError, match=r"\(7,\).*\(8, 8\)"):
        mask | torch.ones(7, dtype=torch.bool)
    with pytest.raises(TypeError):
        mask & torch.ones(8, 8)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[1],
        lambda m: m[-1, 1:],
        lambda m: m[None, :, None],
        lambda m: m[..., None, :, :],
        lambda m: m[:, [2, 0, 0]],
        lambda m: m[torch.tensor([False, True], device=m.device)],
        lambda m: m[:0],
        lambda m: m.unsqueeze(-3).squeeze(2),
        lambda m: m[:, :1].expand(4, -1, 5, -1, -1),
        lambda m: m.flatten(0, 1).unflatten(0, (3, 2)),
        lambda m: m.reshape(-1, 70, 70).view(1, 6, 70, 70),
        lambda m: m.transpose(0, 1),
        lambda m: m.transpose(-1, -2),
        lambda m: m.permute(1, 0, 3, 2),
        lambda m: torch.select(m, 1, 2).narrow(0, 1, 1),
        lambda m: torch.as_tensor(m.unbind(1)[2]),
        lambda m: next(iter(m)),
        lambda m: m.detach().clone().contiguous().bool().cpu(),
    ],
)
def test_leading_dimensions(device, change):
    for mask in samples(device):
        assert_mask(change(mask), change(mask.to_dense()))


def test_other_operations_ask_for_a_dense_copy():
    mask, dense = masks.padding([3, 4], 4), torch.ones(2, 1, 4, 4)
    for operation in (
        lambda: mask[..., 2],
        lambda: mask[0, 0, 1],
        lambda: mask[0, 0][None, :, None],
        lambda: mask.unsqueeze(-1),
        lambda: mask.transpose(0, 2),
        lambda: mask.view(-1),
        lambda: mask.float(),
        lambda: mask.to(torch.int8),
        lambda: mask.sum(),
        lambda: mask.fill_(True),
        lambda: mask.data[..., 0],
        lambda: dense.masked_fill(mask, 0),
        lambda: dense[mask],
        lambda: dense.bool().copy_(mask),
        lambda: dense.bool().__iand__(mask),
        lambda: torch.logical_not(mask, out=dense.bool()),
    ):
        with pytest.raises(NotImplementedError, match="to_dense"):
            operation()


def test_moving_and_inference_mode(device):
    for mask in samples():
        with torch.inference_mode():
            moved = (mask.to(device)[0] | masks.causal(70)).detach()
            assert mask.to("cpu", torch.bool) is mask
        assert moved.device.type == moved.pattern.device.type == device.type and not moved.is_inference()
        assert_mask(moved, mask.to_dense()[0] | masks.causal(70).to_dense())


def test_a_mask_as_a_buffer(device):
    def holder(mask):
        module = torch.nn.Linear(2, 2)
        module.register_buffer("mask", mask)
        return module

    source, target = holder(masks.bigbird(70, block_size=4)), holder(masks.causal(70)).to(device).half()
    assert len(target.mask._tensors) == 5
    target.load_state_dict(source.state_dict())
    assert target.mask.device.type == device.type
    assert_mask(copy.deepcopy(target).mask, source.mask.to_dense())
    assert_mask(target.mask, source.mask.to_dense())


def test_pattern_and_size():
    mask = masks.causal(100, block_size=32) & masks.sliding_window(100, 40)
    assert mask.block_size == 32 and mask.pattern == Pattern._from_dense(mask.to_dense(), 32)
    assert masks.from_layout(torch.eye(100), 64).nbytes < 1000
    length = 1 << 20
    long = masks.causal(length) & masks.sliding_window(length, 4096)
    assert long.nbytes < 100 and long.density == (4097 * length - 4096 * 4097 // 2) / length**2
    assert repr(long).count("\n") == 33


def test_text_picture():
    lines = ["Mask(shape=(3, 3), device='cpu', density=0.6667)", "██· ·", "████·", "██████"]
    assert str(masks.causal(3)).splitlines() == f"{masks.causal(3)}".splitlines() == lines
    assert str(masks.padding([64, 1], 64)).endswith("\n(one cell is 2 x 2; first of 2)")
    assert str(masks.causal(0)) == "Mask(shape=(0, 0), device='cpu', density=0)"


@pytest.mark.parametrize("cells", [1, 5, 100])
def test_pictures_shade_by_share(device, cells):
    for mask in (*samples(device), masks.documents([30, 40], True, [3, 20])):
        shares, side = picture.shares(mask._support, cells)
        first = mask.to_dense().flatten(0, -2)[: mask.shape[-2]].cpu().double()
        expected = [[part.mean() for part in rows.split(side, 1)] for rows in first.split(side)]
        assert max(shares.shape) <= cells
        np.testing.assert_allclose(shares, expected)


def test_plot():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert masks.causal(3, kv_len=4).plot(ax) is ax
    assert ax.images[0].get_array().tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]


def through_file(mask, **keywords):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **keywords)


def test_copies_and_files(device):
    for mask in (*samples(device), masks.swin((7, 10), 4, 1, block_size=8, device=device)):
        for again in copy.deepcopy(mask), copy.copy(mask), pickle.loads(pickle.dumps(mask)), through_file(mask):
            assert again.device == mask.device and again.block_size == mask.block_size
            assert_mask(again, mask.to_dense())
        assert through_file(mask, map_location="cpu").is_cpu


def test_pickles_name_only_public_paths():
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(samples()[2], 2)) if "sparsa" in str(word)}
    assert words == {"sparsa.masks Mask", "sparsa Pattern"}


def test_format_1_still_loads():
    saved, (i, j) = torch.load(FIXTURE, weights_only=True), grid(12, 12)
    expected = {
        "band": (j <= i) & (i - j <= 6) & ((i - j) % 2 == 0),
        "documents": dense_documents([5, 7], [8, 4], causal=True),
        "box or not lines": (j < torch.tensor([2, 9]).view(2, 1, 1, 1)) | ((i != 3) & (j != 3)),
        "axes": (i // 8 == j // 8) & (i % 4 // 2 == j % 4 // 2),
        "blocks and band": ((i * j) % 3 == 0) & (j <= i),
    }
    assert saved.keys() == expected.keys()
    for name, dense in expected.items():
        assert_mask(saved[name], dense)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 3}, "formats 1 and 2, got 3"),
        ({"shape": (8, 9)}, "offsets"),
        ({"block_size": 3}, "power of two"),
        ({"rule": torch.tensor([99])}, "unknown rule 99"),
        ({"rule": torch.tensor([1, 0])}, "more numbers"),
        ({"rule": torch.tensor([3, 1, 0, 8, 0, 9])}, "outside"),
        ({"rule": torch.tensor([8, 1, 2, 1, 0, 2, 2])}, "go down"),
        ({"pattern": Pattern.from_layout(torch.eye(3), 4)}, "cannot hold"),
    ],
)
def test_damaged_files_are_refused(damage, message):
    state = masks.documents([3, 5]).__reduce_ex__(2)[1][0]
    with pytest.raises(ValueError, match=message):
        Mask(state | damage)
