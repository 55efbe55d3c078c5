import warnings

import pytest
import torch

from sparsa import masks


def chosen(q, k, **keywords):
    return masks.top_blocks(q, k, 2, **{"block_size": 16, "causal": True} | keywords)


def test_training_on_causal_top_blocks_warns():
    fixed, learned = torch.randn(1, 1, 64, 8), torch.randn(1, 1, 64, 8, requires_grad=True)
    for q, k in ((fixed, learned), (learned, fixed)):
        with pytest.warns(UserWarning, match="later tokens") as caught:
            mask = chosen(q, k)
        assert [warning.filename for warning in caught] == [__file__]
        assert torch.equal(mask.to_dense(), chosen(q.detach(), k.detach()).to_dense())
    with pytest.warns(UserWarning, match="later tokens"):
        torch.compile(chosen, backend="eager", fullgraph=True)(learned, fixed)


def test_no_warning_where_nothing_can_learn_to_look_ahead():
    learned = torch.randn(1, 1, 64, 8, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        chosen(learned.detach(), learned.detach())
        chosen(learned, learned, causal=False)
        chosen(learned, learned, block_size=1)
        chosen(learned[:, :, -1:], learned)
        with torch.no_grad():
            chosen(learned, learned)
