"""One call of `sparsa.attention`, held against the oracle with every gradient."""

import dataclasses
import math
from typing import NamedTuple

import pytest
import torch

import sparsa
from sparsa.kernels.attention.dropout import kept
from tests.attention.oracle import dense_attention
from tests.support.accuracy import assert_accurate
from tests.support.targets import Target

_DROPOUT_SEED = 1234
_SIGN_DRAWS = 12
_PER_HEAD = ("alibi_slopes", "sinks")


class Setup(NamedTuple):
    """A back end, with the dtype and head size that a test uses on it."""

    target: Target
    dtype: torch.dtype
    width: int

    def __str__(self):
        return f"{self.target}-{str(self.dtype).removeprefix('torch.')}-{self.width}"

    @property
    def device(self):
        return self.target.device

    def size(self, usual, *, interpreted=None, gpu=None):
        """A test's size: the interpreter needs a small one, and a GPU splits only large ones."""
        choice = interpreted if self.target.interpreted else gpu if self.device.type == "cuda" else None
        return usual if choice is None else choice

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def inputs(self, q_len, kv_len=None, *, batch=1, heads=2, key_heads=None, v_width=None):
        """Large queries give a few keys most of the weight, so that one wrong entry shows in half precision too."""
        keys = (batch, key_heads or heads, q_len if kv_len is None else kv_len)
        q = self.randn(batch, heads, q_len, self.width) * 1.5
        return q, self.randn(*keys, self.width), self.randn(*keys, v_width or self.width)


def _hopper_serves(q, k, v, mask, options):
    q, k, v = (x.values()[None] if x.is_nested else x for x in (q, k, v))
    aligned = all(
        x.stride(3) != 1 or not any(size % 8 for size in (x.storage_offset(), *x.stride()[:3])) for x in (q, k, v)
    )
    return (
        aligned
        and q.dtype in (torch.bfloat16, torch.float16)
        and all(x.shape[3] % 8 == 0 and x.shape[3] <= 256 for x in (q, v))
        and options.get("activation", "softmax") == "softmax"
        and not is_sparse(options.get("bias"))
        and not options.get("relative")
        and not (is_sparse(mask) and mask.is_floating_point())
    )


def attend(q, k, v, mask=None, **options):
    """`sparsa.attention`, skipping the test if "hopper" is forced on a call that it does not promise to serve."""
    try:
        return sparsa.attention(q, k, v, mask, **options)
    except ValueError as error:
        if "back end 'hopper' cannot serve" in str(error) and not _hopper_serves(q, k, v, mask, options):
            pytest.skip(str(error))
        raise


def survivors_after(seed, shape, dropout_p, device):
    """The weights that the first call after `torch.manual_seed(seed)` keeps."""
    torch.manual_seed(seed)
    words = torch.randint(2**31, (2,), device=device)
    batch, heads, q_len, kv_len = shape
    streams, i, j = (torch.arange(size, device=device) for size in (batch * heads, q_len, kv_len))
    return kept(words, streams.view(batch, heads, 1, 1), i[:, None], j, dropout_p)


def is_sparse(x):
    return isinstance(x, (sparsa.BlockSparseTensor, sparsa.SparseCSRTensor))


def allowed_by(mask, q_len, kv_len):
    """The entries that take part, as a dense bool tensor."""
    if mask is None or isinstance(mask, str):
        everything = torch.ones(q_len, kv_len, dtype=torch.bool)
        return everything if mask is None else everything.tril(kv_len - q_len)
    if isinstance(mask, torch.Tensor) and mask.is_floating_point():
        return mask.pattern.to_dense() if is_sparse(mask) else mask != -math.inf
    dense = mask.to_dense()
    return dense.expand(*dense.shape[:-2], q_len, kv_len)


def _float_tensors(q, k, v, mask, options):
    named = {"q": q, "k": k, "v": v, "mask": mask} | {name: options.get(name) for name in ("bias", *_PER_HEAD)}
    named |= {f"table {number}": term.table for number, term in enumerate(options.get("relative", ()))}
    named |= {f"captured {number}": x for number, x in enumerate(options.get("score_mod", (None, ()))[1])}
    return {name: x for name, x in named.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}


def _options_with(leaves, options):
    replaced = options | {name: leaves[name] for name in options if name in leaves}
    if "relative" in options:
        terms = enumerate(options["relative"])
        replaced["relative"] = [dataclasses.replace(term, table=leaves[f"table {number}"]) for number, term in terms]
    if "score_mod" in options:
        make, captured = options["score_mod"]
        replaced["score_mod"] = make(*(leaves.get(f"captured {number}", x) for number, x in enumerate(captured)))
    return replaced


def _results(outputs, incoming, leaves, again=False):
    results = dict(zip(("out", "lse"), outputs, strict=False))
    incoming = [grad.to(output.dtype) for grad, output in zip(incoming, outputs, strict=True)]
    grads = torch.autograd.grad(outputs, list(leaves.values()), incoming, retain_graph=again)
    return results | {f"grad of {name}": grad for name, grad in zip(leaves, grads, strict=True)}


def _dense_results(tensors, allowed, options, incoming, dtype):
    leaves = {name: (x.to_dense() if is_sparse(x) else x).detach().to(dtype) for name, x in tensors.items()}
    for name in leaves.keys() & _PER_HEAD:
        leaves[name] = leaves[name][..., None, None].expand(*leaves["q"].shape[:3], 1).clone()
    leaves = {name: x.requires_grad_() for name, x in leaves.items()}
    options = _options_with(leaves, options)
    if "mask" in leaves:
        options["bias"] = leaves["mask"].masked_fill(~allowed, 0) + options.get("bias", 0)
    outputs = dense_attention(leaves["q"], leaves["k"], leaves["v"], allowed, **options)
    results = _results(outputs[: len(incoming)], incoming, leaves, True)
    captured, generator = (
        {name: x for name, x in leaves.items() if "captured" in name},
        torch.Generator().manual_seed(0),
    )
    for _ in range(_SIGN_DRAWS if captured else 0):
        signs = (torch.randint(2, outputs[0].shape[:3], generator=generator) * 2 - 1).to(allowed.device)
        flipped = [grad * signs.view(*signs.shape, *[1] * (grad.dim() - 3)) for grad in incoming]
        for name, grad in _results(outputs[: len(incoming)], flipped, captured, True).items():
            results.setdefault(f"flipped {name}", []).append(grad.double())
    for name, x in tensors.items():
        if is_sparse(x):
            results[f"grad of {name}"] = results[f"grad of {name}"] * x.pattern.to_dense().to(x.device)
    return results


def _summed_over_queries(exact, plain, shape):
    """A per-head gradient, and one that is off by two standard deviations of plain PyTorch's rounding errors.

    It has too few elements for the worst of their own errors to be a steady measure.
    """
    total, variance = (x.sum((2, 3)).sum_to_size(shape) for x in (exact, (plain - exact) ** 2))
    return total, total + 2 * variance.sqrt()


def check(q, k, v, mask=None, *, return_lse=False, grad_out=None, **options):
    """Compares the results and all gradients with dense float64, and returns them by name.

    `score_mod` is a function that makes one from tensors, and those tensors.
    """
    tensors = _float_tensors(q, k, v, mask, options)
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    incoming = [torch.randn(*q.shape[:3], v.shape[3]).to(q) if grad_out is None else grad_out]
    if return_lse:
        incoming.append(torch.randn(q.shape[:3]).to(q).to(torch.promote_types(q.dtype, torch.float32)))
    read_only = [q, k, v, *incoming]
    before = [x.clone() for x in read_only]

    torch.manual_seed(_DROPOUT_SEED)
    arguments = leaves["q"], leaves["k"], leaves["v"], leaves.get("mask", mask)
    outputs = attend(*arguments, return_lse=return_lse, **_options_with(leaves, options))
    actual = _results(outputs if return_lse else [outputs], incoming, leaves)
    assert actual["out"].dtype == q.dtype
    assert not return_lse or actual["lse"].dtype == incoming[1].dtype
    assert all(map(torch.equal, read_only, before)), "an input was written to"

    allowed = allowed_by(mask, q.shape[2], k.shape[2]).to(q.device)
    if options.get("dropout_p"):
        options["survivors"] = survivors_after(
            _DROPOUT_SEED, (*q.shape[:3], k.shape[2]), options["dropout_p"], q.device
        )
    exact, plain = (_dense_results(tensors, allowed, options, incoming, dtype) for dtype in (torch.float64, q.dtype))
    for name, result in actual.items():
        expected, of = (exact[name], plain[name]), name.removeprefix("grad of ")
        if of in _PER_HEAD:
            expected = _summed_over_queries(*expected, result.shape)
        elif "captured" in of:  # The same measure, estimated by flipping the signs of whole rows' gradients.
            errors = torch.stack(plain[f"flipped {name}"]) - torch.stack(exact[f"flipped {name}"])
            expected = exact[name], exact[name] + 2 * errors.square().mean(0).sqrt()
        if is_sparse(tensors.get(of)):
            assert result.pattern == tensors[of].pattern, f"{name} is on another pattern"
            result = result.to_dense()
        assert_accurate(result, *expected, name=name)
    return actual


def check_counts(q, k, v, mask):
    """With all scores 0, `lse` counts each row's keys, which shows one wrong entry in any dtype."""
    lse = attend(torch.zeros_like(q), k, v, mask, return_lse=True)[1]
    counts = allowed_by(mask, q.shape[2], k.shape[2]).sum(-1).to(q.device)
    if counts.dim() > 1:
        counts = counts.repeat_interleave(q.shape[1] // counts.shape[-2], -2)
    torch.testing.assert_close(lse.exp().round().long(), counts.expand_as(lse))
