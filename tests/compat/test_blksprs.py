"""The blksprs layer, against dense tensors everywhere and against blksprs itself on a GPU."""

import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F

import sparsa.compat.blksprs as ours


class Inputs:
    """Two compressed tensors of 2 x 4 x 4 blocks, each with an empty row, and their dense forms."""

    def __init__(self, size, device):
        torch.manual_seed(0)
        self.size = size
        self.lx, self.ly = (torch.rand(2, 4, 4, device=device) < 0.5 for _ in range(2))
        self.lx[0, 1] = self.ly[1, 2] = False
        self.full, self.striped = torch.ones_like(self.lx), self.lx[..., :1].repeat(1, 1, 4)
        self.X, self.Y = (torch.randn(2, 4 * size, 4 * size, device=device) * self.kept(x) for x in (self.lx, self.ly))
        self.I = torch.rand_like(self.X).argsort(-1).int()
        self.linear, self.norm = torch.nn.Linear(4 * size, size, device=device), torch.nn.LayerNorm(4 * size).to(device)
        self.X.requires_grad_()
        self.x, self.y, self.i = self.pack(self.X, self.lx), self.pack(self.Y, self.ly), self.pack(self.I, self.lx)

    def kept(self, layout):
        return layout.repeat_interleave(self.size, 1).repeat_interleave(self.size, 2)

    def pack(self, dense, layout, size=None):
        size = size or self.size
        return dense.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)[layout]

    def both(self, move):
        return self.pack(move(self.X), move(self.lx)), move(self.lx)

    def per_row(self, numbers, padding):
        used = self.lx.any(-1, keepdim=True)
        return self.pack(F.pad(numbers[..., None], (0, self.size - 1), value=padding), used), used

    def blocks(self, dense, size):
        return F.max_pool2d(dense.ne(0).float(), size, ceil_mode=True).bool()

    def heads(self, dense):
        return self.pack(dense[..., : self.size], self.full[..., :1]), self.full[..., :1].contiguous()

    def attention(self, hidden, bias):
        q, k = self.X[..., : self.size], self.Y[..., : self.size]
        scores = (q @ k.mT * self.size**-0.5 + bias).masked_fill(~self.kept(self.lx) | hidden, -1e30)
        return self.heads((scores.softmax(-1) * self.kept(self.lx)) @ q)[0]


def _split(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)


def _scattered(t):
    return torch.zeros_like(t.X).scatter(2, t.I.long(), t.X)


LOWEST = torch.finfo(torch.float32).min
# Name: (the call, its result from dense tensors).
CASES = {
    **{
        name: (lambda bs, t, name=name: getattr(bs.ops, name)(t.X, t.ly, t.size), lambda t: t.pack(t.X, t.ly))
        for name in ("to_sparse", "to_sparse_shaped", "to_blksprs")
    },
    **{
        name: (lambda bs, t, name=name: getattr(bs.ops, name)(t.x, t.lx, t.size, 2), lambda t: t.X + 2 * ~t.kept(t.lx))
        for name in ("to_dense", "to_dense_shaped", "from_blksprs")
    },
    "is_row_striped_layout": (
        lambda bs, t: tuple(map(bs.ops.is_row_striped_layout, (t.striped, t.lx))), lambda t: (True, False)),
    "to_sparse_row_striped": (
        lambda bs, t: bs.ops.to_sparse_row_striped(t.X, t.striped, t.size), lambda t: t.pack(t.X, t.striped)),
    "to_dense_row_striped": (
        lambda bs, t: bs.ops.to_dense_row_striped(t.pack(t.X, t.striped), t.striped, t.size),
        lambda t: t.X * t.kept(t.striped)),
    "adapt_layout": (
        lambda bs, t: bs.ops.adapt_layout(t.x, t.lx, t.size, 2 * t.size),
        lambda t: (t.pack(t.X, t.blocks(t.X, 2 * t.size), 2 * t.size), t.blocks(t.X, 2 * t.size))),
    "gather": (
        lambda bs, t: bs.ops.gather(t.pack(t.X, t.ly), t.ly, -1, t.i, t.lx, t.size),
        lambda t: t.pack((t.X * t.kept(t.ly)).gather(2, t.I.long()), t.lx)),
    "scatter": (lambda bs, t: bs.ops.scatter(t.x, t.lx, 2, t.i, t.ly, t.size), lambda t: t.pack(_scattered(t), t.ly)),
    "scatter_reduce": (
        lambda bs, t: bs.ops.scatter_reduce(t.x, t.lx, 1, t.i, t.ly, t.size),
        lambda t: t.pack(torch.zeros_like(t.X).scatter_add(1, t.I.long(), t.X), t.ly)),
    "matmul": (lambda bs, t: bs.ops.matmul(t.x, t.lx, t.y, t.ly, t.ly, t.size), lambda t: t.pack(t.X @ t.Y, t.ly)),
    **{
        name: (
            lambda bs, t, name=name: getattr(bs.ops, name)(t.x, t.lx, t.size),
            lambda t: t.pack(t.X.masked_fill(~t.kept(t.lx), -1e30).softmax(-1), t.lx),
        )
        for name in ("softmax", "softmax_fused")
    },
    "transpose": (lambda bs, t: bs.ops.transpose(t.x, t.lx, t.size), lambda t: t.both(lambda x: x.mT)),
    "repeat": (
        lambda bs, t: bs.ops.repeat(t.x, t.lx, (2, 1, 3), t.size), lambda t: t.both(lambda x: x.repeat(2, 1, 3))),
    "repeat_interleave": (
        lambda bs, t: bs.ops.repeat_interleave(t.x, t.lx, 2, t.size, t.ly.repeat(2, 1, 1)),
        lambda t: (t.pack(t.X[[0, 0, 1, 1]], kept := t.lx[[0, 0, 1, 1]] & t.ly.repeat(2, 1, 1)), kept)),
    "split": (lambda bs, t: bs.ops.split(t.x, t.lx, 2, -1, t.size), lambda t: t.both(_split)),
    "merge": (
        lambda bs, t: bs.ops.merge(t.x, t.lx, 2, -1, t.size), lambda t: t.both(lambda x: torch.cat([*x], 1)[None])),
    "flash_attention": (
        lambda bs, t: bs.ops.flash_attention(
            *t.heads(t.X), *t.heads(t.Y), *t.heads(t.X), t.lx, t.size, None, t.y > 1, t.ly, t.x, t.lx),
        lambda t: t.attention(t.Y > 1, t.X)),
    "flash_attention_build_layout_cache": (
        lambda bs, t: bs.ops.flash_attention(
            *t.heads(t.X), *t.heads(t.Y), *t.heads(t.X), t.lx, t.size,
            layout_cache=bs.ops.flash_attention_build_layout_cache(t.lx, *[t.heads(t.X)[1]] * 3, 4, 4, 1)),
        lambda t: t.attention(False, 0)),
    "row_wise_sum": (lambda bs, t: bs.ops.misc.row_wise_sum(t.x, t.lx, t.size), lambda t: t.per_row(t.X.sum(-1), 0)),
    "row_wise_max": (
        lambda bs, t: bs.ops.misc.row_wise_max(t.x, t.lx, t.size),
        lambda t: t.per_row(t.X.masked_fill(~t.kept(t.lx), LOWEST).amax(-1), LOWEST)),
    "row_wise_add": (
        lambda bs, t: bs.ops.misc.row_wise_add(t.x, t.lx, t.per_row(t.Y.sum(-1), 7)[0], t.size),
        lambda t: t.pack(t.X + t.Y.sum(-1, keepdim=True), t.lx)),
    "row_wise_sub": (
        lambda bs, t: bs.ops.misc.row_wise_sub(t.x, t.lx, bs.ops.misc.row_wise_sum(t.x, t.lx, t.size, True)[0], t.size),
        lambda t: t.pack(t.X - t.X.sum(-1, keepdim=True), t.lx)),
    "broadcast_add": (
        lambda bs, t: bs.ops.misc.broadcast_add(t.X[:, 0], t.Y[:, 0], t.ly, t.size),
        lambda t: t.pack(t.X[:, 0, :, None] + t.Y[:, :1], t.ly)),
    "broadcast_sub": (
        lambda bs, t: bs.ops.misc.broadcast_sub(t.X[:, 0], t.Y[:, 0], t.ly, t.size),
        lambda t: t.pack(t.X[:, 0, :, None] - t.Y[:, :1], t.ly)),
    "build_distribution_layout": (
        lambda bs, t: bs.layouting.build_distribution_layout(t.i // 2, t.lx, 2, t.X.shape, t.size),
        lambda t: t.blocks(torch.zeros_like(t.Y).scatter_add(2, t.I.long() // 2, t.kept(t.lx).float()), t.size)),
    "build_sparsity_layout": (lambda bs, t: bs.layouting.build_sparsity_layout(t.Y, t.size), lambda t: t.ly),
    "build_sparsity_layout_full": (
        lambda bs, t: bs.layouting.build_sparsity_layout_full(t.Y, t.size), lambda t: t.full),
    "build_sparsity_layout_adaption": (
        lambda bs, t: bs.layouting.build_sparsity_layout_adaption(t.y * (t.y > 2.5), t.ly, t.size, 16),
        lambda t: t.blocks(t.Y > 2.5, 16)),
    "build_sparsity_layout_matmul": (
        lambda bs, t: bs.layouting.build_sparsity_layout_matmul(t.lx, t.ly), lambda t: t.blocks(t.X @ t.Y, t.size)),
    "build_sparsity_layout_matmul_fast": (
        lambda bs, t: bs.layouting.build_sparsity_layout_matmul_fast(t.lx, t.ly),
        lambda t: t.blocks(t.X.abs() @ torch.ones_like(t.X) @ t.Y.abs(), t.size)),
    "build_sparsity_layout_matmul_outer": (
        lambda bs, t: bs.layouting.build_sparsity_layout_matmul_outer(t.lx, t.ly),
        lambda t: t.blocks(t.X.abs() @ torch.ones_like(t.X) + torch.ones_like(t.X) @ t.Y.abs(), t.size)),
    **{
        name: (
            lambda bs, t, name=name: getattr(bs.utils, name)(t.x, t.lx, t.size, t.linear),
            lambda t: t.heads(t.linear(t.X)),
        )
        for name in ("apply_torch_linear", "apply_torch_linear_cached")
    },
    **{
        name: (
            lambda bs, t, name=name: getattr(bs.utils, name)(t.x, t.lx, t.size, t.norm),
            lambda t: t.pack(t.norm(t.X), t.lx),
        )
        for name in ("apply_torch_normalisation", "apply_function_applicable_row_wise")
    },
    "apply_torch_dropout": (
        lambda bs, t: bs.utils.apply_torch_dropout(t.x, t.lx, t.size, torch.nn.Dropout(1.0)), lambda t: t.x * 0),
    "do_shape_blocksparse": (lambda bs, t: bs.utils.do_shape_blocksparse(t.X[None]), lambda t: (t.X, t.X[None].shape)),
    "undo_shape_blocksparse": (lambda bs, t: bs.utils.undo_shape_blocksparse(t.X, (1, 2, 7, 7)), lambda t: t.X[None]),
}  # fmt: skip


def _assert_same(actual, expected, inputs, tolerance):
    actual, expected = (x if isinstance(x, tuple) else (x,) for x in (actual, expected))
    for result, wanted in zip(actual, expected, strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert result == wanted
            continue
        wanted = wanted.as_subclass(torch.Tensor)
        is_float = wanted.is_floating_point()
        torch.testing.assert_close(result, wanted, atol=tolerance * is_float, rtol=tolerance * is_float)
        if wanted.requires_grad:
            weights = torch.randn_like(wanted)
            grads = [torch.autograd.grad(y, inputs.X, weights, retain_graph=True)[0] for y in (result, wanted)]
            torch.testing.assert_close(*(g * inputs.kept(inputs.lx) for g in grads), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("size", [16, 256])
def test_it_equals_dense(name, size, device):
    inputs, (call, dense) = Inputs(size, device), CASES[name]
    _assert_same(call(ours, inputs), dense(inputs), inputs, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_blksprs(name):
    theirs, inputs, call = pytest.importorskip("blksprs"), Inputs(16, "cuda"), CASES[name][0]
    differentiable = not name.startswith(("row_wise", "broadcast")) and name != "scatter"
    with torch.set_grad_enabled(differentiable):
        # blksprs multiplies float32 with the precision of TF32.
        tolerance = 5e-2 if any(word in name for word in ("matmul", "linear", "flash")) else 1e-4
        _assert_same(call(ours, inputs), call(theirs, inputs), inputs, tolerance)


def _functions(bs):
    spaces = bs.ops, bs.ops.misc, bs.layouting, bs.utils, bs.utils.validation
    names = [(n, name) for n, space in enumerate(spaces) for name in getattr(space, "__all__", vars(space))]
    found = {(n, name): getattr(spaces[n], name) for n, name in names if not name.startswith("_")}
    return {key: x for key, x in found.items() if inspect.isfunction(x)}


def test_every_function_has_a_case():
    elsewhere = ("validate", "en", "disable", "build_causal", "flash_attention_relative", "flash_attention_warm_up")
    names = {name for _, name in _functions(ours) if not name.startswith(elsewhere)}
    assert names == CASES.keys()


def test_the_signatures_are_those_of_blksprs():
    theirs, own = _functions(pytest.importorskip("blksprs")), _functions(ours)
    assert theirs.keys() <= own.keys()
    for key, function in theirs.items():
        wanted, found = (
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (function, own[key])
        )
        assert found[: len(wanted)] == wanted, key


def test_a_layout_written_in_place_is_read_again():
    x, layout = torch.ones(1, 16, 16), torch.tensor([[[1, 0]]])
    assert ours.ops.to_dense(x, layout, 16)[0, 0, 0] == 1
    layout.copy_(layout.flip(-1))
    assert ours.ops.to_dense(x, layout, 16)[0, 0, 0] == 0


def test_larger_blocks_round_the_shape_up():
    values, layout = ours.ops.adapt_layout(torch.ones(1, 16, 16), torch.tensor([[[0, 0, 1]]]), 16, 32)
    assert layout.tolist() == [[[False, True]]] and values[0, :16, :16].sum() == values.sum() == 256


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("size", [16, 256])
def test_an_index_out_of_range_reads_zero_and_writes_nothing(dim, size, device):
    t = Inputs(size, device)
    extent = t.X.shape[dim]
    index = torch.rand_like(t.X).argsort(dim) * 3 - extent  # distinct along `dim`; a third are in range
    inside = (index >= 0) & (index < extent)
    packed, spare = t.pack(index, t.full), index.where(inside, extent)
    longer = F.pad(t.X, (0, 0) * (2 - dim) + (0, 1))
    gathered = ours.ops.gather(t.x, t.lx, dim, packed, t.full, size)
    _assert_same(gathered, t.pack(longer.gather(dim, spare), t.full), t, 0)
    scattered = torch.zeros_like(longer).scatter_add(dim, spare, t.X).narrow(dim, 0, extent)
    for scatter in (ours.ops.scatter, ours.ops.scatter_reduce):
        _assert_same(scatter(t.x, t.lx, dim, t.pack(index, t.lx), t.ly, size), t.pack(scattered, t.ly), t, 0)
    layout = ours.layouting.build_distribution_layout(t.pack(index, t.lx), t.lx, dim, t.X.shape, size)
    assert torch.equal(layout, t.blocks(scattered, size))


def test_wrap_gives_the_class_and_keeps_the_gradient():
    x = torch.randn(1, 16, 16, requires_grad=True)
    for wrapped in (ours.BlksprsTensor.wrap(x), ours.BlksprsTensor(x)):
        assert type(wrapped) is ours.BlksprsTensor and wrapped.data_ptr() == x.data_ptr()
        out = ours.ops.transpose(wrapped, torch.ones(1, 1, 1), 16)[0]
        assert isinstance(out, ours.BlksprsTensor) and torch.equal(torch.autograd.grad(out, x, x)[0], x.mT)


def test_a_wrapped_tensor_is_a_parameter_that_copies_and_loads():
    module = torch.nn.ParameterList([torch.nn.Parameter(ours.BlksprsTensor.wrap(x := torch.randn(1, 16, 16)))])
    torch.save(module.state_dict(), file := io.BytesIO())
    (twin,) = copy.deepcopy(module).parameters()
    assert torch.equal(twin, x) and torch.equal(torch.load(io.BytesIO(file.getvalue()))["0"], x)


@pytest.mark.parametrize("name", CASES)
def test_wrapped_inputs_give_the_same(name):
    inputs, (call, dense) = Inputs(16, "cpu"), CASES[name]
    expected = dense(inputs)
    for field in ("x", "y", "i", "Y", "lx", "ly"):
        setattr(inputs, field, ours.BlksprsTensor.wrap(getattr(inputs, field)))
    _assert_same(call(ours, inputs), expected, inputs, 1e-3)


def test_errors_have_the_phrases_that_programs_match():
    x, layout, odd = torch.ones(1, 16, 16), torch.ones(1, 1, 1), torch.ones(1, 17)
    for phrase, call in [
        ("divisible", lambda: ours.ops.to_sparse(torch.ones(1, 17, 16), layout, 16)),
        ("divisible", lambda: ours.ops.misc.broadcast_add(odd, odd, layout, 16)),
        ("divisible", lambda: ours.ops.split(x, layout, 2, 2, 16)),
        ("divisible", lambda: ours.layouting.build_distribution_layout(x.int(), layout, 2, (1, 16, 17), 16)),
        ("divisible", lambda: ours.utils.apply_torch_linear(x, layout, 16, torch.nn.Linear(17, 16))),
        ("row-striped", lambda: ours.ops.to_dense_row_striped(x, torch.tensor([[[1, 0]]]), 16)),
        ("not supported", lambda: ours.ops.scatter_reduce(x, layout, 2, x.int(), layout, 16, "max")),
        ("sparsity_layout_mask", lambda: ours.ops.flash_attention(*(x, layout) * 3, layout, 16, attention_mask=x)),
    ]:
        with pytest.raises(ValueError, match=phrase):
            call()


def test_validation():
    check, x, layout = ours.utils.validation, torch.ones(2, 16, 16), torch.ones(1, 1, 3)
    calls = [
        ("dimensions", lambda: check.validate_dimensions(x[0])),
        ("contiguous", lambda: check.validate_contiguous(x.mT)),
        ("same dtype", lambda: check.validate_dtype_float(x, x.half())),
        ("float", lambda: check.validate_dtype_float(x.int())),
        ("float32", lambda: check.validate_dtype_float_32(x.half())),
        ("int32", lambda: check.validate_dtype_int(x)),
        ("int8", lambda: check.validate_dtype_integral(x)),
        ("not supported", lambda: check.validate_dtype_supported(x.cfloat())),
        ("same device", lambda: check.validate_device(x, x.to("meta"))),
        ("positive integer", lambda: check.validate_positive_integer(0, "n")),
        ("positive integers", lambda: check.validate_positive_integer_tuple((1, 2), 3, "n")),
        ("non-negative", lambda: check.validate_non_negative_integer(-1, "n")),
        ("non-negative", lambda: check.validate_non_negative_integer_tuple((0, -1), 2, "n")),
        ("must not exceed", lambda: check.validate_distribution_shape((1, 32, 16), x.shape, 2)),
        ("shape", lambda: check.validate_sparsity(16, (x, layout))),
        ("shape", lambda: check.validate_sparsity_dense(16, (x, layout))),
        ("divisible", lambda: check.validate_sparsity_dense(16, (x[:, 1:], layout))),
        ("0 or 1", lambda: check.validate_sparsity(16, (x, layout * 2))),
        ("divisible", lambda: check.validate_sparsity_block_size(32, x)),
        ("at least 16", lambda: check.validate_sparsity_block_size(8)),
        ("power of 2", lambda: check.validate_sparsity_block_size(48)),
    ]
    for phrase, call in calls:
        with pytest.raises(ValueError, match=f"{phrase}.*got"):
            call()
    for call in (lambda: check.validate_dimension(3), lambda: check.validate_indices(x.int() * 2, 0, x.shape)):
        with pytest.raises(IndexError, match="out of"):
            call()
    assert check.validate_dimension(-1) == 2 and check.ensure_contiguous(x.mT).is_contiguous()
    ours.utils.disable_validation()
    ours.utils.disable_contiguous()
    try:
        assert all(call() is None for _, call in calls) and not check.ensure_contiguous(x.mT).is_contiguous()
        with pytest.raises(ValueError, match=r"\(3, 16, 16\)"):
            ours.ops.softmax(x, layout, 16)
    finally:
        ours.utils.enable_validation()
        ours.utils.enable_contiguous()


def test_a_row_s_addend_sums_its_gradient_in_float32():
    x, y = torch.zeros(300, 16, 16, dtype=torch.bfloat16), torch.zeros(1, 16, 1, dtype=torch.bfloat16)
    out = ours.ops.misc.row_wise_add(x, torch.ones(1, 1, 300, dtype=torch.bool), y.requires_grad_(), 16)
    assert torch.equal(torch.autograd.grad(out.sum(), y)[0], torch.full_like(y, 4800))
