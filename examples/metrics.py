"""Scores of Gaussian predictions."""

import math

import torch
from torch import Tensor


def regression_scores(mean: Tensor, variance: Tensor, y: Tensor, y_scale: Tensor | float = 1.0) -> dict[str, float]:
    """Return the RMSE and NLL in the target's own units (Appendix D), and the coverage of the 95% interval.

    Args:
        mean: The predicted means of the standardised targets.
        variance: The predicted variances, with the noise.
        y: The standardised targets.
        y_scale: What the targets were divided by.
    """
    error, stddev = ((y - mean) * y_scale).detach(), (variance.sqrt() * y_scale).detach()
    z = error / stddev
    return {
        "rmse": error.square().mean().sqrt().item(),
        "nll": (0.5 * z.square() + stddev.log()).mean().item() + 0.5 * math.log(2 * math.pi),
        "coverage": (z.abs() < torch.special.ndtri(torch.tensor(0.975))).float().mean().item(),
    }
