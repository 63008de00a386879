"""Rows of data: their checks, and slicing that respects batch and output dimensions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.checks import IMAGE_HINT, broadcast_batch_shapes
from .._utils.inputs import (
    Inputs,
    Placement,
    as_columns,
    at_least_float32,
    leaves,
    map_inputs,
    named_leaves,
    rows_shape,
    select_rows,
)


class Rows(NamedTuple):
    """Inputs, targets ``(..., N)`` or ``(..., N, T)``, and noise variances laid out like the targets.

    ``row_dim`` is the dimension of the targets that counts rows. A noise that all rows share has size 1 there, because
    each slice of N copies would have a gradient of size N. A reader may attach each row's ``group``, ``(N,)``, and say
    that all these rows are held out.
    """

    x: Inputs
    y: Tensor
    noise: Tensor | None
    row_dim: int
    group: Tensor | None = None
    is_held_out: bool = False

    @property
    def num_rows(self) -> int:
        """N."""
        return self.y.size(self.row_dim)

    @property
    def noise_varies(self) -> bool:
        """Whether each row has a noise of its own."""
        return self.noise is not None and self.noise.size(self.row_dim) > 1

    @property
    def has_target(self) -> Tensor:
        """Which rows have a target that is not NaN."""
        return ~self.y.isnan().movedim(self.row_dim, 0).reshape(self.num_rows, -1).all(-1)

    def where(self, is_kept: Tensor) -> "Rows":
        """Gather the rows of a mask."""
        return self if is_kept.all() else self.take(is_kept.nonzero().squeeze(-1).to(self.y.device))

    def take(self, index: Tensor) -> "Rows":
        """Gather the given rows."""
        return self._select(Tensor.index_select, index)

    def chunks(self, size: int | None) -> Iterator["Rows"]:
        """Yield consecutive runs of at most ``size`` rows, or all rows at once for ``None``."""
        if size is None or size >= self.num_rows:
            yield self
        else:
            for start in range(0, self.num_rows, size):
                yield self._select(Tensor.narrow, start, min(size, self.num_rows - start))

    def to(self, placement: Placement) -> "Rows":
        """Move to where a model takes its data."""
        noise, group = (None if part is None else part.to(placement.device) for part in (self.noise, self.group))
        return self._replace(x=placement.inputs(self.x), y=placement.targets(self.y), noise=noise, group=group)

    def _select(self, method: Callable[..., Tensor], *where: object) -> "Rows":
        noise = method(self.noise, self.row_dim, *where) if self.noise_varies else self.noise
        group = None if self.group is None else method(self.group, 0, *where)
        x, y = select_rows(self.x, method, *where), method(self.y, self.row_dim, *where)
        return Rows(x, y, noise, self.row_dim, group, self.is_held_out)


def check_layout(x: Any) -> Any:
    """Return non-empty inputs as ``(..., N, D)``, or as a dict or tuple of tensors with equal numbers of rows."""
    x = as_columns(map_inputs(lambda part: part, x))
    parts = dict(named_leaves(x)) or {"x": x}
    for name, part in parts.items():
        _check_tensor(name, part)
        if part.numel() == 0:
            raise ValueError(f"{name} has shape {tuple(part.shape)}, so it holds 0 rows of data; at least 1 is needed.")
    if len({len(part) for part in parts.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(part)}" for name, part in parts.items())
        raise ValueError(f"The parts of x must have the same number of rows, along their first dimension, but {sizes}.")
    return x


def check_inputs(x: Any, *, handles_nan: Callable[[Inputs], bool] | None = None) -> Any:
    """Return inputs that pass :func:`check_layout` and are finite.

    Args:
        x: The inputs.
        handles_nan: Whether the model gives finite results on some rows. If so, NaN passes. It is shown the first row
            at which each column is missing.
    """
    x = check_layout(x)
    for name, part in named_leaves(x):
        if part.sum().isfinite():  # Unlike a mask, this needs no memory.
            continue
        table = part if part is x else part.reshape(len(part), -1)
        _check_finite(name, table, row_dim=-2, allow_nan=handles_nan is not None)
        gaps = _first_gaps(table)
        if handles_nan is not None and not handles_nan(select_rows(x, Tensor.index_select, gaps)):
            # Blame first a column that is missing in none of the rows that pass.
            passes = torch.tensor([handles_nan(select_rows(x, Tensor.narrow, row, 1)) for row in gaps.tolist()])
            handled = table.index_select(-2, gaps[passes.to(gaps.device)]).isnan().any(-2, keepdim=True)
            _check_finite(name, table.masked_fill(handled, 0), row_dim=-2)
            _check_finite(name, table, row_dim=-2)
    return x


def _first_gaps(table: Tensor) -> Tensor:
    """Return the first row, and each column's first row that holds NaN."""
    missing = table.isnan().reshape(-1, *table.shape[-2:]).any(0)
    return missing.byte().argmax(0).unique()


def check_same_dtype(x: Any, y: Any) -> None:
    """Require the targets in the dtype of the inputs, or in float32 beside inputs in half precision."""
    are_floats = all(isinstance(part, Tensor) and part.is_floating_point() for part in (x, y))
    if are_floats and y.dtype not in (x.dtype, at_least_float32(x.dtype)):
        raise TypeError(f"y is {y.dtype} but x is {x.dtype}. Convert both to the model's dtype with .to(dtype).")


def check_rows(x: Inputs, y: Tensor, *, num_targets: int | None, allow_nan: bool) -> Rows:
    """Check targets against inputs that have passed :func:`check_inputs`.

    Args:
        x: The inputs.
        y: The targets. Integers and booleans are converted, and a single column is one target.
        num_targets: T for targets ``(..., N, T)``, or ``None`` for ``(..., N)``.
        allow_nan: Whether NaN marks a missing target.
    """
    _check_tensor("y", y)
    first = leaves(x)[0]
    if y.device not in {part.device for part in leaves(x)}:
        raise ValueError(f"y is on {y.device} but x is on {first.device}. Call y.to('{first.device}').")
    if not y.is_floating_point():
        y = y.to(at_least_float32(first.dtype) if first.is_floating_point() else torch.get_default_dtype())

    *batch_shape, num_rows = rows_shape(x)
    expected = (num_rows,) if num_targets is None else (num_rows, num_targets)
    received = tuple(y.shape)
    if num_targets is None and received[-2:] == (num_rows, 1):
        y = y.squeeze(-1)
    elif num_targets == 1 and received[-2:] != expected:
        y = y.unsqueeze(-1)
    row_dim = -len(expected)
    if y.shape[row_dim:] != expected:
        hint = "Give one target per row and output. Labels are class numbers, and several targets need num_outputs=."
        hint = IMAGE_HINT if batch_shape and received[:1] == first.shape[:1] else hint
        raise ValueError(
            f"x of shape {tuple(first.shape)} has {num_rows} rows, so y must have shape "
            f"(..., {', '.join(map(str, expected))}); got {received}. {hint}"
        )
    broadcast_batch_shapes(x=batch_shape, y=y.shape[:row_dim])
    _check_finite("y", y, row_dim=row_dim, allow_nan=allow_nan)
    return Rows(x, y, None, row_dim)


def with_noise(rows: Rows, noise: Tensor | float, *, batch_shape: torch.Size) -> Rows:
    """Attach positive noise variances to the rows of a model with the given batch shape."""
    noise = as_variances(noise)
    received, event_shape = tuple(noise.shape), rows.y.shape[rows.row_dim :]
    if rows.row_dim == -1 and received[-2:] == (rows.num_rows, 1) and batch_shape[-1:] != (rows.num_rows,):
        noise = noise.squeeze(-1)
    elif rows.row_dim == -2 and received == (rows.num_rows,) and rows.num_rows > 1:
        if event_shape[0] == event_shape[1]:
            raise ValueError(
                f"noise of shape {received} could be per row or per output. Pass noise[:, None] or noise[None, :]."
            )
        noise = noise.unsqueeze(-1)
    noise_batch_shape = noise.shape[: rows.row_dim]
    broadcast_batch_shapes(noise=noise_batch_shape, y=rows.y.shape[: rows.row_dim], model=batch_shape)
    noise = noise.to(rows.y.device)[(None,) * (len(event_shape) - noise.dim())]
    if any(size not in (1, own) for size, own in zip(noise.shape[rows.row_dim :], event_shape, strict=True)):
        raise ValueError(
            f"noise must be a scalar or hold one variance per target, {tuple(event_shape)}; got shape {received}."
        )
    return rows._replace(noise=noise)


def as_variances(noise: Tensor | float, *, allow_zero: bool = False) -> Tensor:
    """Return finite noise variances above zero as a tensor."""
    if not isinstance(noise, Tensor):
        try:
            noise = torch.tensor(noise, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"noise must be a variance, as a number or a tensor; got {type(noise).__name__}.") from None
    if not (valid := noise.isfinite() & (noise >= 0 if allow_zero else noise > 0)).all():
        raise ValueError(f"noise is a variance, so it must be positive and finite; got {noise[~valid][0].item()}.")
    return noise


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        whole = name.partition("[")[0] if isinstance(value, int | float) else name  # It is part of a list of rows.
        remedy = f"{name}.to_numpy()" if hasattr(value, "to_numpy") else f"torch.as_tensor({whole})"
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}. Convert it with {remedy}.")
    if value.dim() == 0:
        raise ValueError(f"{name} must have one entry per row, got a scalar.")


def _check_finite(name: str, values: Tensor, *, row_dim: int, allow_nan: bool = False) -> None:
    if values.sum().isfinite():
        return
    bad = values.isinf() if allow_nan else ~values.isfinite()
    if not bad.any():
        return
    index = bad.nonzero()[0].tolist()
    place = f"row {index[row_dim]}" + (f", column {index[-1]}" if row_dim == -2 else "")
    if index[:row_dim]:
        place += f" of batch {tuple(index[:row_dim])}"
    value = values[tuple(index)]
    remedy = "Drop or impute it." if value.isinf() else "Drop or impute it, or use a network that handles NaN."
    if name == "y" and value.isnan():
        remedy = "Drop it, or use a Gaussian likelihood under gpytorch.settings.observation_nan_policy('fill')."
    raise ValueError(f"{name} holds {value.item()} at {place}. {remedy}")
