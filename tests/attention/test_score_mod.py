"""`score_mod` on every back end."""

import pytest

from tests.scores.mods import MODS, check_mod


@pytest.mark.parametrize("name", MODS)
def test_results_and_gradients(setup, name):
    length = setup.size(150, interpreted=45, gpu=333)
    check_mod(setup, name, length, length + 21, "causal", return_lse=True)
