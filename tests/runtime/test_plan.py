"""A plan serves every call that meets its conditions, and no other."""

import gc
import random
import weakref

import pytest
import torch

import sparsa
from sparsa.runtime import env
from sparsa.runtime.plan import Planned, observed, step
from sparsa.runtime.symbols import either, larger, smaller
from sparsa.runtime.tables import derived


def _arithmetic(a, b, c):
    mixed = (a * b - c) // larger(b, 1) + (a | c) % 7 + (1 << smaller(c, 5)) - (-a).bit_length()
    if a < b:
        return mixed * 0 + either(b == c, a, -c), min(a, c)
    return round(mixed / 3) + (a > c) * b, len(range(c % 3))


def test_a_plan_computes_what_its_planner_would():
    planned, draw = Planned(_arithmetic), random.Random(0)
    for _ in range(2000):
        numbers = [draw.randint(0, 12) for _ in range(3)]
        assert planned(*numbers) == _arithmetic(*numbers)
    assert len(planned.plans) == 5


VIEWS = {
    "flatten": lambda x: x.flatten(0, 1),
    "flatten all": lambda x: x.mT.flatten(),
    "unflatten": lambda x: x.flatten(1, 2).unflatten(1, x.shape[1:]),
    "index": lambda x: x[0, None, ..., 1:3],
    "slice past the end": lambda x: x[:, 2:50],
    "expand": lambda x: x[:, :1].expand(2, x.shape[0], 3, x.shape[2]),
    "view": lambda x: x.contiguous().view(-1, x.shape[2]).to(torch.float64),
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_views_of_a_spec_are_a_tensors(name):
    planned, draw = Planned(VIEWS[name]), random.Random(0)
    for _ in range(200):
        x = torch.randn([draw.randint(2, 5) for _ in range(3)])[draw.randint(0, 1) :, :: draw.randint(1, 2)]
        x = x.permute(draw.sample(range(3), 3))
        assert torch.equal(planned(x), VIEWS[name](x))


def test_new_sizes_find_the_old_plan_and_other_dtypes_do_not():
    def doubled(x):
        out = x.new_empty((2, *x.shape))
        out[0].copy_(x), out[1].copy_(x)
        return out

    planned = Planned(doubled)
    for length in range(1, 40):
        assert torch.equal(planned(x := torch.randn(length, 3)), torch.stack([x, x]))
    assert [step.name for step in planned.plans[0].steps] == ["TensorBase.copy_"] * 2 and len(planned.plans) == 1
    assert planned(torch.ones(2, 3).double()).dtype is torch.float64 and planned(torch.ones(4)).shape == (2, 4)


def test_a_table_is_looked_up_for_each_pattern():
    @derived
    def rows_of(pattern, shift):
        return pattern._rows() + shift

    planned = Planned(lambda pattern, shift: rows_of(pattern, shift).to(torch.int32))
    for count in range(2, 9):
        pattern = sparsa.Pattern.from_layout(torch.eye(count), 1)
        assert planned(pattern, count).tolist() == list(range(count, 2 * count))
    assert len(planned.plans) == 1


def test_a_setting_that_was_asked_for_is_a_condition():
    planned = Planned(lambda: "careful" if env.is_deterministic() else "quick")
    try:
        for mode in (False, True, False):
            torch.use_deterministic_algorithms(mode)
            assert planned() == ("careful" if mode else "quick")
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_planner_can_neither_read_nor_hold_a_tensor():
    x = torch.ones(3)
    with pytest.raises(TypeError, match="what a tensor holds"):
        Planned(observed(lambda x: int(x.sum())))(x)
    with pytest.raises(TypeError, match="cannot hold a tensor"):
        Planned(lambda out: step(torch.Tensor.copy_, out, x))(x)


def test_a_plan_keeps_no_tensor_of_its_call():
    planned, x = Planned(lambda x: x.mT.contiguous()), torch.ones(3, 3)
    gc.disable()
    try:
        references = [weakref.ref(x), weakref.ref(planned(x))]
        del x
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


def test_a_buffer_is_freed_after_its_last_step():
    references = []

    def chain(x):
        for _ in range(4):
            step(lambda y: references.append((weakref.ref(y), sum(old() is not None for old, _ in references))), x)
            x = x.new_empty(x.shape).copy_(x)
        return x

    assert Planned(chain)(ones := torch.ones(3)).equal(ones) and [alive for _, alive in references] == [0, 1, 1, 1]
