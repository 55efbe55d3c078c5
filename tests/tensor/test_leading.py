import pytest
import torch

from tests.tensor.examples import assert_holds, example

CALLS = {
    "int": lambda x: x[1],
    "ints": lambda x: x[1, -1],
    "inner": lambda x: x[:, 2],
    "slices": lambda x: x[1:, ::2],
    "nothing": lambda x: x[:, :0],
    "ellipsis": lambda x: x[..., 0, :, :],
    "new": lambda x: x[None, :, None],
    "new last": lambda x: x[:, :, None],
    "list": lambda x: x[[1, 1, 0]],
    "tensor": lambda x: x[:, torch.tensor([2, 0], device=x.device)],
    "pairs": lambda x: x[[0, 1, 1], [2, 0, 1]],
    "bools": lambda x: x[torch.tensor([[True, False, True], [False, True, False]])],
    "select": lambda x: x.select(1, -2),
    "index_select": lambda x: x.index_select(0, torch.tensor([1], device=x.device)),
    "iterate": lambda x: list(x)[1],
    "flatten": lambda x: x.flatten(0, 1),
    "reshape": lambda x: x.reshape(3, -1, *x.shape[-2:]),
    "squeeze": lambda x: x.unsqueeze(1).unsqueeze(0).squeeze(2),
    "expand": lambda x: x[:, :1].expand(4, -1, 2, -1, -1),
    "swap": lambda x: x.transpose(0, 1),
    "permute": lambda x: x.permute(1, 0, 3, 2),
    "transpose": lambda x: torch.transpose(x, -1, -2)[0],
    "t": lambda x: x[0, 0].t(),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("block_size", [1, 4])
def test_leading_dimensions_match_dense(name, block_size, device):
    call = CALLS[name]
    for split in range(3):
        s, dense, stored = example((2, 3)[:split], (2, 3)[split:], block_size=block_size, device=device, grad=True)
        for flip in (lambda x: x, lambda x: x.mT):
            result, expected = call(flip(s)), call(flip(dense))
            assert_holds(result, expected, call(flip(stored)), exact=True)
            weights = torch.randn_like(expected)
            (grad,) = torch.autograd.grad((result.to_dense() * weights).sum(), s)
            assert_holds(grad, torch.autograd.grad((expected * weights).sum(), dense)[0] * stored, stored)


def test_a_shared_pattern_stays_shared():
    s = example((2, 3)).sparse
    for moved in (s[0], s[:, [1, 0]], s.transpose(0, 1), s.flatten(0, 1), s[None], s.expand(2, 2, 3, 7, 10)):
        assert moved.pattern is s.pattern


@pytest.mark.parametrize("split", range(3))
def test_an_index_out_of_range_raises(split):
    s = example((2, 3)[:split], (2, 3)[split:]).sparse
    for index in (2, (0, -4), (0, 0, 0, 0, 0), [0, 5]):
        with pytest.raises(IndexError):
            s[index]
