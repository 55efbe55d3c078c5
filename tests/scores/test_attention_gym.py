"""Every mask of attention-gym is traced, and equals what FlexAttention makes of it."""

import pytest
import torch

from sparsa import masks
from tests.masks.checks import assert_mask
from tests.scores.functions import flex_dense

gym = pytest.importorskip("attn_gym.masks")
pytestmark = pytest.mark.filterwarnings("error:sparsa cannot trace")

SQUARE = 256, 256
OFFSETS = [0, 70, 71, 160, 256]

# Each name's arguments, given a function that makes tensors on the device, and the shape.
CASES = {
    "batchify_mask_mod": (lambda t: (gym.causal_mask, 48), SQUARE),
    "generate_block_diffusion_mask": (lambda t: (128, 12), SQUARE),
    "generate_dilated_sliding_window": (lambda t: (40, 3), SQUARE),
    "generate_doc_mask_mod": (lambda t: (gym.generate_sliding_window(20), t(OFFSETS)), SQUARE),
    "generate_packed_causal_doc_mask_mod": (lambda t: (t(OFFSETS),), SQUARE),
    "generate_vision_cross_attention_mask_mod": (lambda t: (t([[0, 90], [20, 90], [90, 200]]), 50), (200, 150)),
    "generate_global_sliding_window": (lambda t: (17, t(range(256)) % 101 == 0), SQUARE),
    "generate_jetspec_training_mask_mod": (lambda t: (100, 12), (96, 196)),
    "generate_jetspec_tree_causal_mask_mod": (
        lambda t: (90, gym.build_tree_ancestor_matrix([(n - 1) // 3 for n in range(40)], t(0).device)),
        (40, 130),
    ),
    "generate_natten": (lambda t: (16, 16, 5, 7), SQUARE),
    "generate_tiled_natten": (lambda t: (16, 16, 5, 7, 4, 8), SQUARE),
    "generate_morton_natten": (lambda t: (16, 16, 5, 7), SQUARE),
    "generate_prefix_lm_mask": (lambda t: (77,), SQUARE),
    "generate_shared_prefix_mask_mod": (lambda t: (t(OFFSETS), t([0, 0, 2, 0])), SQUARE),
    "generate_sliding_window": (lambda t: (45,), SQUARE),
    "generate_sta_mask_mod_2d": (lambda t: ((16, 16), (12, 4), (4, 4), 10), (270, 270)),
    "generate_sta_mask_mod_3d": (lambda t: ((4, 8, 8), (2, 6, 6), (2, 2, 2), 10), (270, 270)),
    "generate_spatial_head_mask_mod": (lambda t: (16, 6, 40, 2, True, 16), SQUARE),
    "generate_temporal_head_mask_mod": (lambda t: (16, 8, 70, 1), (576, 576)),
    "generate_vsa_mask_mod": (
        lambda t: (torch.randint(8, (2, 3, 8, 3)).to(t(0).device), 32, t([32, 5, 32, 31, 1, 32, 20, 32])),
        (2, 3, *SQUARE),
    ),
}


def test_no_mask_is_left_out():
    assert {name for name in dir(gym) if name.startswith("generate_")} <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_from_function(name, device):
    arguments, shape = CASES[name]
    fn = getattr(gym, name)(*arguments(lambda values: torch.tensor(values, device=device)))
    assert_mask(masks.from_function(fn, shape, device=device), flex_dense(fn, shape, device))


def test_block_masks(device):
    chosen = torch.rand(2, 3, 8, 8, device=device).argsort()[..., :3]
    sizes = torch.tensor([32, 5, 32, 31, 1, 32, 20, 32], device=device)
    expected = flex_dense(gym.generate_vsa_mask_mod(chosen, 32, sizes), (2, 3, *SQUARE), device)
    assert_mask(masks.from_flex(gym.create_vsa_block_mask(chosen, 32, 8, sizes)), expected)
    causal = gym.causal.create_causal_block_mask_fast(1, 1, 300, 300, device)
    assert_mask(masks.from_flex(causal), flex_dense(gym.causal_mask, (1, 1, 300, 300)))
