"""Observations and their noise, in BoTorch's shapes."""

import torch
from torch import Tensor

from .._data.rows import as_variances, check_inputs, check_rows, check_same_dtype


def check_points(X: Tensor) -> Tensor:
    """Return finite points. Integers, as of a discrete design, become float64."""
    X = check_inputs(X)
    return X if X.is_floating_point() else X.double()


def check_observations(X: Tensor, Y: Tensor, num_outputs: int | None = None) -> tuple[Tensor, Tensor]:
    """Require finite points ``(..., n, d)``, and outcomes ``(..., n, m)`` that may be NaN. ``None`` allows any m."""
    for name, value, columns in (("X", X, "d"), ("Y", Y, "m")):
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name} must be a tensor, got {type(value).__name__}. Convert it with torch.as_tensor({name})."
            )
        if value.dim() < 2:
            raise ValueError(
                f"{name} must have shape (..., n, {columns}), got {tuple(value.shape)}. "
                f"For a single column, pass {name}.unsqueeze(-1)."
            )
    if not X.is_floating_point():
        Y = Y.double()
    X, num_outputs = check_points(X), num_outputs or Y.size(-1)
    if Y.shape[-2:] != (X.size(-2), num_outputs):
        raise ValueError(
            f"X has {X.size(-2)} rows, so Y must have shape (..., {X.size(-2)}, {num_outputs}); got {tuple(Y.shape)}."
        )
    check_same_dtype(X, Y)
    return X, check_rows(X, Y, num_targets=num_outputs, allow_nan=True).y


def check_transformed(x: Tensor, y: Tensor, original: Tensor) -> tuple[Tensor, Tensor]:
    """Refuse a NaN that an outcome transform has made, as a logarithm may. It would pass for a missing outcome."""
    if (is_lost := y.isnan() & ~original.isnan()).any():
        raise ValueError(f"The outcome transform makes Y nan at row {is_lost.nonzero()[0, -2].item()}.")
    return check_observations(x, y)


def check_valid_range(valid_range: Tensor | tuple[float, float] | None, y: Tensor) -> Tensor | None:
    """Return the ends as float64 ``(2, m)``, for outcomes ``(..., n, m)``."""
    if valid_range is None:
        return None
    ends = torch.as_tensor(valid_range, dtype=torch.float64, device=y.device)
    if ends.shape not in ((2,), (2, y.size(-1))) or not (ends[0] < ends[1]).all():
        raise ValueError(
            f"valid_range must be (low, high) with low < high, or (2, {y.size(-1)}) for each outcome's own; "
            f"got {ends.tolist()}."
        )
    return ends.reshape(2, -1).expand(2, y.size(-1)).clone()


def check_noise(noise: Tensor, outcome_shape: torch.Size, *, allow_zero: bool) -> Tensor:
    """Return variances for outcomes ``(..., n, m)`` as float64 ``(..., m, n)``, without adding batch dimensions."""
    num_rows, num_outputs = outcome_shape[-2:]
    if noise.dim() == 1 or any(
        size not in (1, own) for size, own in zip(noise.shape[-2:], outcome_shape[-2:], strict=False)
    ):
        raise ValueError(f"The noise must broadcast to (..., {num_rows}, {num_outputs}), got {tuple(noise.shape)}.")
    as_variances(noise, allow_zero=allow_zero)
    return noise.double().expand(*noise.shape[:-2], num_rows, num_outputs).mT


def check_variances(noise: Tensor | None, y: Tensor, *, allow_zero: bool) -> Tensor:
    """Return the user's variances for outcomes ``y`` as float64 ``(..., n, m)``, with NaN for the unknown ones."""
    noise = y.new_tensor(torch.nan) if noise is None else noise
    if not isinstance(noise, Tensor):
        raise TypeError(f"The noise must be a tensor of variances, got {type(noise).__name__}.")
    known = check_noise(noise.masked_fill(noise.isnan(), 1), y.shape, allow_zero=allow_zero).mT
    return known.masked_fill(noise.isnan(), torch.nan)
