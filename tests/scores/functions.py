"""Mask functions for the tests, and what FlexAttention makes of them."""

import random

import torch
from torch.nn.attention.flex_attention import create_mask

from sparsa.scores.tracer import Trace

SHAPE = 2, 2, 45, 70


def flex_dense(fn, shape, device="cpu"):
    return create_mask(fn, *(1, 1, *shape)[-4:], device=device).reshape(shape)


def traced(fn, device="cpu", shape=SHAPE):
    trace = Trace(shape, torch.device(device))
    return trace.finish(trace.follow(fn))


def random_function(seed, device="cpu", halves=True):
    """A function for `SHAPE` of exactly rounded operations, with negative numbers, overflow, infinities and NaN."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch, heads, _, length = SHAPE

    def integers(*shape):
        dtype = rng.choice([torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
        values = torch.randint(-9, 10, shape, generator=generator)
        values = values.sort().values if rng.random() < 0.7 else values
        return (values * rng.choice([1, 1, 1, 7, 2**28, 2**60])).to(device, dtype)

    def floats(*shape):
        dtype = rng.choice([torch.float32, torch.float32, torch.float64, *[torch.float16, torch.bfloat16] * halves])
        values = torch.randn(shape, generator=generator).sort().values * rng.choice([1, 30, 1e30])
        if rng.random() < 0.3:
            values[..., rng.randrange(shape[-1])] = rng.choice([torch.nan, torch.inf, -torch.inf])
        return values.to(device, dtype)

    def leaf(make):
        side, vector, per_batch, per_head = rng.choice([2, 3]), make(length), make(batch, length), make(heads)
        return rng.choice([lambda x: vector[x[side]], lambda x: per_batch[x[0], x[side]], lambda x: per_head[x[1]]])

    def applied(choices, *parts):
        function = rng.choice(choices)
        return lambda x: function(*(part(x) for part in parts))

    def integer(depth):
        if depth == 0 or rng.random() < 0.1:
            side = rng.choice([2, 3])
            return rng.choice([lambda x: x[side], lambda x: x[2] - x[3], leaf(integers)])
        n, small, table = rng.choice([1, 2, 3, 16, 37, 100]), rng.choice([0, 1, 3, 5]), integers(11)
        signed, big = rng.choice([n, n, -n]), rng.choice([2**27, -(2**31), 2**31 + 5, 2**58, -(2**62)])
        if (kind := rng.random()) < 0.45:
            return applied(
                [
                    lambda a: a + n, lambda a: n - a, lambda a: a * n, lambda a: -a, lambda a: ~a, lambda a: a.abs(),
                    lambda a: a.long() * big, lambda a: a.long() + big, lambda a: a.int() * 2**27, lambda a: a.char(),
                    lambda a: a.long() // signed, lambda a: a.long() % signed, lambda a: a.long().fmod(signed),
                    lambda a: torch.div(a.long(), signed, rounding_mode="trunc"), lambda a: a << small,
                    lambda a: a >> small, lambda a: a & n, lambda a: a.clamp(0, n), lambda a: a.long() << 60,
                    lambda a: table[a.long() % 22 - 11], lambda a: a.sign(), lambda a: a**2,
                ],
                integer(depth - 1),
            )  # fmt: skip
        if kind < 0.85:
            return applied(
                [
                    torch.add, torch.sub, torch.sub, torch.mul, torch.minimum, torch.maximum, torch.bitwise_and,
                    torch.bitwise_or, torch.bitwise_xor, lambda a, b: a // (b.long() % 5 + 1),
                    lambda a, b: a % (b.long() % 7 - 9), lambda a, b: a.long() >> (b.long() & 7),
                    lambda a, b: a.long() << (b.long() & 63),
                ],
                integer(depth - 1), integer(depth - 1),
            )  # fmt: skip
        if kind < 0.93:
            return applied([torch.where], boolean(depth - 1), integer(depth - 1), integer(depth - 1))
        return applied([lambda a: torch.where(a == a, a, 0).clamp(-1e4, 1e4).long()], real(depth - 1))

    def real(depth):
        if depth == 0 or rng.random() < 0.1:
            return rng.choice([leaf(floats), applied([lambda a: a.float(), lambda a: a.double()], integer(depth))])
        n = rng.choice([0.25, -2.5, 3.0, 1024.0])
        if (kind := rng.random()) < 0.4:
            return applied(
                [
                    lambda a: a * n, lambda a: a + n, lambda a: n - a, lambda a: a / 4, torch.abs, torch.neg,
                    torch.floor, torch.ceil, torch.round, torch.trunc, lambda a: a.clamp(max=n), lambda a: a.float(),
                    lambda a: a.double().sqrt(),
                ],
                real(depth - 1),
            )  # fmt: skip
        if kind < 0.9:
            choices = [torch.add, torch.sub, torch.sub, torch.mul, torch.div, torch.minimum, torch.maximum]
            return applied(choices, real(depth - 1), real(depth - 1))
        return applied([torch.where], boolean(depth - 1), real(depth - 1), real(depth - 1))

    def boolean(depth):
        if depth > 0 and (kind := rng.random()) < 0.3:
            choices = [torch.logical_and, torch.logical_or, torch.logical_xor, torch.eq, lambda a, b: a & ~b]
            return applied(choices, boolean(depth - 1), boolean(depth - 1)) if kind > 0.03 else leaf(booleans)
        number = rng.choice([integer, integer, real])
        choices = [torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne]
        return applied(choices, number(depth), number(rng.randint(0, depth)))

    def booleans(*shape):
        return integers(*shape) > 0

    function = boolean(3)
    return lambda b, h, i, j: function((b, h, i, j))
