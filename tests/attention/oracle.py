"""Attention on dense tensors, straight from its definition, for autograd to differentiate."""

import math

import torch
import torch.nn.functional as F

_ACTIVATIONS = {"silu": F.silu, "relu": F.relu, "identity": lambda scores: scores}


def _product(a, b):
    """As PyTorch's, which sums half types in float32, but quick on any CPU."""
    return (a.float() @ b.float()).to(a.dtype) if a.element_size() == 2 else a @ b


def _relative_scores(q, term):
    differences = torch.atleast_2d(term.q_coords)[:, :, None] - torch.atleast_2d(term.k_coords)[:, None, :]
    rows = (differences.long().clamp(term.lo, term.hi) - term.lo)[:, None]
    scores = _product(q, term.table.mT).gather(-1, rows.expand(*q.shape[:3], -1))
    if term.q_valid is not None:
        scores = scores * torch.atleast_2d(term.q_valid)[:, None, :, None]
    if term.k_valid is not None:
        scores = scores * torch.atleast_2d(term.k_valid)[:, None, None, :]
    return scores


def modified(score_mod, scores, allowed):
    """The function of scalars, for each allowed score. It works in float32 at least, as FlexAttention does."""
    places = allowed.expand_as(scores).nonzero(as_tuple=True)
    given = scores[places].to(torch.promote_types(scores.dtype, torch.float32))
    return scores.index_put(places, torch.vmap(score_mod)(given, *places).to(scores.dtype))


def dense_attention(
    q, k, v, allowed, *, scale=None, bias=None, dropout_p=0.0, survivors=None, softcap=None, alibi_slopes=None,
    sinks=None, relative=(), activation="softmax", out_scale=None, score_mod=None,
):  # fmt: skip
    """`out` and `lse` in the dtype of the inputs. Slopes and sinks are given per query, as `(B, H, Lq, 1)`."""
    heads, q_len, kv_len = q.shape[1], q.shape[2], k.shape[2]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    if allowed.dim() > 2:
        allowed = allowed.repeat_interleave(heads // allowed.shape[-3], -3)
    scores = _product(q, k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    for term in relative:
        scores = scores + _relative_scores(q, term)
    if alibi_slopes is not None:
        i, j = torch.arange(kv_len - q_len, kv_len, device=q.device), torch.arange(kv_len, device=q.device)
        scores = scores - alibi_slopes * (i[:, None] - j).abs()
    if bias is not None:
        scores = scores + bias
    if score_mod is not None:
        scores = modified(score_mod, scores, allowed)
    lse = None
    if activation == "softmax":
        scores = scores.masked_fill(~allowed, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks], -1)
        empty = (scores == -math.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
        weights = scores.softmax(-1).masked_fill(empty, 0)[..., :kv_len]
    else:
        weights = _ACTIVATIONS[activation](scores).masked_fill(~allowed, 0)
    if survivors is not None:
        weights = weights * survivors / (1 - dropout_p)
    return _product(weights, v) * (1 if out_scale is None else out_scale), lse
