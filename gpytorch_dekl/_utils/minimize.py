"""Minimisation by L-BFGS (Nocedal, 1980), on the variables' own device.

A trust region takes the place of the line search. Every step is then one evaluation, which ``torch.where`` accepts or
rejects, so no step waits for the device.
"""

from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# The past steps that estimate the curvature.
_HISTORY = 10
# Only between runs of this many steps is the device asked whether the search has ended.
_STEPS_PER_CHECK = 3
# In nats. Data cannot tell two values apart whose losses differ by so little.
_TOLERANCE = 1e-3


@torch.no_grad()
def minimize(loss: Callable[[Tensor], Tensor], start: Tensor, *, max_steps: int = 60, reach: float = 1.0) -> Tensor:
    """Return the minimiser of a function of a float64 tensor.

    Args:
        loss: A negative log density, summed over the rows. A step to where it is not finite or defined is rejected.
        start: Where to begin.
        max_steps: The most evaluations.
        reach: How far the first step may move any entry. It grows while steps succeed.
    """

    @torch.enable_grad()
    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        point = point.detach().requires_grad_()
        value = loss(point.view_as(start))
        return value.detach(), torch.autograd.grad(value, point)[0]

    point = start.flatten()
    value, gradient = evaluate(point)
    radius, scale = value.new_tensor(reach), value.new_tensor(1)
    history = deque[tuple[Tensor, Tensor, Tensor]](maxlen=_HISTORY)
    for step in range(max_steps):
        move = -_divided_by_curvature(gradient, history, scale)
        if step % _STEPS_PER_CHECK == 1 and -(move @ gradient) < _TOLERANCE:
            break
        length = move.abs().max()
        move = move * (radius / length).clamp_max(1)
        try:
            new_value, new_gradient = evaluate(point + move)
        except ValueError:  # That is how torch's distributions refuse a value outside their support.
            new_value, new_gradient = value, gradient
        is_better = (new_value < value) & new_gradient.isfinite().all()

        # A step across a concave stretch, or up a cliff, says nothing of the curvature at the minimum.
        change = (new_gradient - gradient).where(is_better, 0)
        curvature = move @ change
        is_convex = curvature > 0
        history.append((move, change, curvature.reciprocal().where(is_convex, 0)))
        scale = torch.where(is_convex, curvature / (change @ change), scale * (1 + is_better))

        radius = torch.where(is_better, 2 * radius, length.minimum(radius) / 4)
        point, value = (point + move).where(is_better, point), new_value.where(is_better, value)
        gradient = new_gradient.where(is_better, gradient)
    return point.view_as(start)


def _divided_by_curvature(gradient: Tensor, history: Iterable[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The two-loop recursion. The history has each move, the gradient's change over it, and 1 over their product."""
    corrections = []
    for move, change, inverse in reversed(list(history)):
        along = inverse * (move @ gradient)
        gradient = gradient - along * change
        corrections.append((move, change, inverse, along))
    direction = scale * gradient
    for move, change, inverse, along in reversed(corrections):
        direction = direction + (along - inverse * (change @ direction)) * move
    return direction
