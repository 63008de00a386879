"""Minimisation by L-BFGS."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

# From this many, the usual history of ten steps would take hundreds of megabytes.
_MANY_VARIABLES = 1_000_000


def minimize(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    *,
    bound: float | None = None,
    max_steps: int = 100,
    tolerance: float = 1e-5,
    parameters: Iterable[Tensor] = (),
) -> Tensor:
    """Return the minimiser of a function of a float64 tensor.

    Args:
        loss: The function.
        start: Where to begin.
        bound: Every entry stays within this of zero, and every parameter within this of its start.
        max_steps: The most steps.
        tolerance: It stops at the first step that gains less than this part of the loss, or of 1 if that is more.
        parameters: Others that the loss reads. Those that need a gradient move too, and are left at their best values.
    """
    variables = [start.detach().clone().requires_grad_(), *(each for each in parameters if each.requires_grad)]

    @torch.no_grad()
    def move_to(point: np.ndarray) -> None:
        parts = start.new_tensor(point).split([variable.numel() for variable in variables])
        for variable, part in zip(variables, parts, strict=True):
            variable.copy_(part.view_as(variable))

    @torch.enable_grad()
    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        move_to(point)
        value = loss(variables[0])
        return value.item(), _flat(torch.autograd.grad(value, variables, materialize_grads=True))

    first = _flat(variables)
    middle = np.where(np.arange(len(first)) < start.numel(), 0, first)
    bounds = None if bound is None else optimize.Bounds(middle - bound, middle + bound)
    options = {"maxiter": max_steps, "ftol": tolerance, "maxcor": 10 if len(first) < _MANY_VARIABLES else 3}
    result = optimize.minimize(value_and_gradient, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    move_to(result.x)
    return variables[0].detach()


def _flat(tensors: Iterable[Tensor]) -> np.ndarray:
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors]).cpu().numpy()
