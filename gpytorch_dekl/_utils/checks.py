"""Checks of arguments and network calls. Every message says what was received and what to do."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor, nn

from .inputs import Inputs

IMAGE_HINT = "Images travel flat: pass x.flatten(1), and restore their shape with Ensemble(learners, input_shape=...)."


def is_missing(value: object) -> bool:
    """Whether this is one of the ways in which a library says that there is no value."""
    if isinstance(value, str):
        return not value.strip()
    is_scalar = isinstance(value, float | np.generic)
    return value is None or type(value).__name__ in ("NAType", "NaTType") or (is_scalar and value != value)


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    """Require an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")


def check_shape(name: str, value: Sequence[int] | None) -> torch.Size:
    """Return a sequence of positive sizes as a ``torch.Size``, which is empty for ``None``."""
    if value is None:
        return torch.Size()
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} must be a sequence of integers such as (3,), got {value!r}.")
    for size in value:
        check_count(f"Each entry of {name}", size)
    return torch.Size(value)


def check_positive(name: str, value: float | Sequence[float] | Tensor, size: int) -> Tensor:
    """Return one positive number, or ``size`` of them, as a float64 vector."""
    values = torch.as_tensor(value, dtype=torch.float64).detach().flatten()
    if len(values) not in (1, size):
        raise ValueError(f"{name} must be one number{f' or {size}' if size > 1 else ''}, got {len(values)}.")
    if not (valid := values.isfinite() & (values > 0)).all():
        raise ValueError(f"{name} must be positive and finite, got {values[~valid][0].item()}.")
    return values


def broadcast_batch_shapes(**shapes: Sequence[int]) -> torch.Size:
    """Broadcast named batch shapes, or name them all in the error."""
    try:
        return torch.broadcast_shapes(*shapes.values())
    except RuntimeError:
        listed = ", ".join(f"{name} has {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"Batch shapes must broadcast, but {listed}.") from None


def check_width(x: Tensor, expected: int) -> None:
    """Require ``x`` to be ``(..., N, expected)``."""
    if x.dim() >= 2 and x.size(-1) == expected:
        return
    if x.shape[-2:] == (expected, 1):
        hint = "For a single row, pass x[None]."
    elif x.dim() > 3 or (x.dim() == 3 and x.shape[1:].numel() == expected):
        hint = IMAGE_HINT
    else:
        hint = f"The network takes {expected} columns."
    raise ValueError(f"Expected x of shape (..., N, {expected}), got {tuple(x.shape)}. {hint}")


def check_mean(mean: Tensor, num_rows: int, *, allow_column: bool = True) -> Tensor:
    """Return a mean function's values as ``(..., N)``. A column ``(..., N, 1)`` would broadcast to N-by-N."""
    # In this order, torch.export learns nothing about the number of rows from a mean of the right shape.
    is_column = mean.dim() > 1 and mean.size(-1) == 1 and mean.size(-2) == num_rows and num_rows > 1
    if is_column and allow_column:
        return mean.squeeze(-1)
    if is_column or (mean.dim() and mean.size(-1) not in (num_rows, 1)):
        raise ValueError(
            f"The mean function must give one value per row, (..., {num_rows}), but gave shape {tuple(mean.shape)}. "
            "Squeeze a column. For several outputs, give it a batch_shape, or use MultitaskMean."
        )
    return mean


def check_computed(values: Tensor) -> Tensor:
    """Return a model's features or mean, if they are finite."""
    if not values.isfinite().all():
        raise ValueError("The model's features or mean hold NaN or infinity. Check its weights and the scale of x.")
    return values


def check_placement(x: Tensor, parameter: Tensor) -> None:
    """Require ``x`` to have the device and dtype of one of the model's parameters."""
    if x.device != parameter.device:
        raise ValueError(
            f"x is on {x.device} but the model is on {parameter.device}. "
            f"Call x.to('{parameter.device}') or model.to('{x.device}')."
        )
    if x.dtype != parameter.dtype and not torch.is_autocast_enabled(x.device.type):
        alternative = f" or model.to({x.dtype})" if x.is_floating_point() else ""
        raise TypeError(
            f"x is {x.dtype} but the model is {parameter.dtype}. Call x.to({parameter.dtype}){alternative}."
        )


def run_network(network: nn.Module, x: Inputs) -> Tensor:
    """Call a user's module, and explain the failures that come from its input.

    The diagnosis follows the failure, because a module may rightly take integers or cast its own input.
    """
    try:
        output = network(x)
    except RuntimeError as error:
        if isinstance(x, Tensor):
            _explain_failure(network, x, error)
        raise
    if not isinstance(output, Tensor):
        raise TypeError(f"{type(network).__name__} must return a tensor, got {type(output).__name__}.")
    return output


def _explain_failure(network: nn.Module, x: Tensor, error: RuntimeError) -> None:
    message = str(error).lower()
    parameter = next(network.parameters(), None)
    if parameter is None or "memory" in message:
        return
    if "type" in message or "device" in message:
        check_placement(x, parameter)
    if any(word in message for word in ("shape", "channels", "size")):
        raise ValueError(
            f"{type(network).__name__} failed on x of shape {tuple(x.shape)}: {error}. Check its width. {IMAGE_HINT}"
        ) from error
