"""The one accuracy rule: as close to float64 as plain PyTorch is in the same dtype, within a factor of two."""

import torch


def _widened(tensor):
    return tensor.detach().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


def assert_accurate(actual, exact, plain=None, name="result"):
    """Checks each element of `actual` against the float64 result `exact`.

    The error allowed is twice the worst of `plain` (the dense computation in `actual`'s dtype), plus the rounding of
    the largest element: one unit for half types, and a few for wider ones, whose sums may run in another order.
    Infinities and NaNs must match exactly.
    """
    assert actual.shape == exact.shape, f"{name}: shape {tuple(actual.shape)}, expected {tuple(exact.shape)}"
    precision = torch.finfo(actual.dtype)
    actual, exact = _widened(actual), _widened(exact)
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite], exact[~finite], equal_nan=True, msg=f"{name}: non-finite values differ")
    if not finite.any():
        return
    units = 1 if precision.bits == 16 else 8
    allowed = units * precision.eps * exact[finite].abs().max().item()
    if plain is not None:
        allowed += 2 * (_widened(plain) - exact)[finite].abs().nan_to_num(0, 0, 0).max().item()
    errors = torch.where(finite, (actual - exact).abs(), 0).nan_to_num(torch.inf, torch.inf)
    worst = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape)) if errors.dim() else ()
    assert errors[worst] <= allowed, (
        f"{name}{list(worst)} is {actual[worst].item()}, expected {exact[worst].item()} within {allowed:.3g}; "
        f"{int((errors > allowed).sum())} of {errors.numel()} elements are off"
    )
