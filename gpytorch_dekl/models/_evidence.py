"""A kernel's hyperparameters, by the evidence of an exact GP on a sample of rows.

The model is y = f(x) + ε, with f ~ GP(0, s·k) and ε ~ N(0, σ²/w) for a row of precision w. The fit maximises
log p(y) under weak log-normal priors (Rasmussen and Williams, 2006).
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from .._gpytorch.parameters import FreeParameters
from .._utils.minimize import minimize
from .._utils.random import permutation

# Of the signal's variance. It keeps the Cholesky factor of a smooth kernel in reach.
LEAST_NOISE = 1e-6
# Of the variance of measurements, where few of them cannot show it.
USUAL_NOISE = 0.02
# The prior deviation of the logarithms of the two variances, and of a factor that all length scales share. Each also
# has a factor of its own, with a deviation of 1, so a few columns can stand out from any number of others.
_STDDEV = 1.5
# The common factor in prior deviations, and the noise's part of the variance. The fit goes on from the best pair: from
# a fixed one, wiggles would pass for noise or noise for wiggles.
_STARTS = tuple(product((0, -1, -2), (0.08, 0.6)))


class KernelFit(NamedTuple):
    """The variances s of the signal, and σ² of the noise ``(K,)``."""

    signal: Tensor
    noise: Tensor


def fit_kernel(
    kernel: Kernel,
    x: Tensor,
    y: Tensor,
    precision: Tensor,
    generator: torch.Generator | None,
    *,
    usual_noise: float = USUAL_NOISE,
    tasks: Tensor | None = None,
    tied: Sequence[int] | None = None,
) -> KernelFit:
    """Fit a float64 kernel of variance 1 in place. Its present parameters are the median of their prior.

    Args:
        kernel: k.
        x: Its inputs, ``(N, D)``.
        y: Standardised targets ``(N, T)``, which share the kernel.
        precision: w, with 0 for a missing target: ``(N, T)``, or ``(N, 1)`` if the targets share their noise too.
        generator: The source of the sample.
        usual_noise: The median of the prior of σ². It decides where few rows cannot tell noise from wiggles.
        tasks: Rows of different tasks ``(N,)`` are of independent functions.
        tied: A number from 0 for each parameter. Those with the same number move together.
    """
    # The cubic cost of the sample stays a small part of the linear cost of training.
    size = min(250 + len(x) // 30, 1000)
    tasks = x.new_zeros(len(x)) if tasks is None else tasks
    x, y, precision, tasks = sample_for_kernel(x, y, precision, tasks[:, None], size=size, generator=generator)
    are_related, parameters = tasks == tasks.mT, FreeParameters(kernel)
    median = parameters.read(like=x)
    tied = list(range(len(median)) if tied is None else tied)
    sizes = [1, max(tied) + 1, 1, precision.size(-1)]

    def unpack(raw: Tensor) -> tuple[Tensor, KernelFit]:
        common, own, signal, noise = raw.split(sizes)
        signal = (_STDDEV * signal[0]).exp()
        noise = usual_noise * (_STDDEV * noise).exp() + LEAST_NOISE * signal
        return median + _STDDEV * common + own[tied], KernelFit(signal, noise)

    def loss(raw: Tensor) -> Tensor:
        values, (signal, noise) = unpack(raw)
        with parameters.replaced_by(values):
            covariance = signal * are_related * to_dense(kernel.forward(x, x))
        row_noise = (noise / precision.clamp_min(LEAST_NOISE)).where(precision > 0, 1 / LEAST_NOISE)
        # Targets that share their noise, as classes do, count as one. Their length scales would overfit otherwise.
        evidence = gp_evidence(covariance, y, row_noise).sum() * precision.size(-1) / y.size(-1)
        return 0.5 * raw.square().sum() - evidence

    def start(common: float, noise: float) -> Tensor:
        """Signal and noise share a variance of 1. Otherwise a start could lose for their sum alone."""
        raw = common, 0, math.log(1 - noise) / _STDDEV, math.log(noise / usual_noise) / _STDDEV
        return torch.cat([x.new_full((size,), value) for size, value in zip(sizes, raw, strict=True)])

    starts = torch.stack([start(*pair) for pair in _STARTS])
    best = torch.stack([loss(raw) for raw in starts]).argmin()
    values, found = unpack(minimize(loss, starts[best], max_steps=50))
    parameters.write(values)
    return found


def gp_evidence(covariance: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """Return log p(y) ``(..., K)``, which is -∞ where the covariance is not positive definite.

    Args:
        covariance: Of the noise-free targets, ``(..., [K], N, N)``.
        y: ``(..., N, T)``.
        noise: The variances ``(..., N, K)``. K is T, or 1 if the targets share them, and are then summed.
    """
    noisy = covariance + noise.mT.diag_embed()
    columns = y.double().mT.unflatten(-2, (noise.size(-1), -1)).mT  # (..., K, N, T/K)
    num_rows, num_targets = columns.shape[-2:]
    with torch.no_grad():
        root, failure = torch.linalg.cholesky_ex(noisy)
        solved = torch.cholesky_solve(columns, root)
        logdet = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1) + num_rows * math.log(2 * math.pi)
    # The first term is yᵀK⁻¹y, with the gradient 2K⁻¹y in y.
    evidence = -0.5 * ((solved * (2 * columns - columns.detach())).sum((-2, -1)) + num_targets * logdet)
    if noisy.requires_grad:  # The closed-form gradient takes half the time of autograd through the factor.
        inverse = torch.cholesky_solve(torch.eye(num_rows).to(root), root)
        slope = 0.5 * (solved @ solved.mT - num_targets * inverse)
        evidence = evidence + (slope * (noisy - noisy.detach())).sum((-2, -1))
    return evidence.where(failure == 0, -torch.inf)


def sample_for_kernel(x: Tensor, *others: Tensor, size: int, generator: torch.Generator | None) -> list[Tensor]:
    """Return at most ``size`` random rows of x and of the other tables, in float64.

    Of the rows at a point where all are equal, one is kept: they would pass for proof that there is no noise.
    """
    tables, subset = (x, *others), permutation(len(x), x.device, generator)[:size]
    rows = torch.cat([table[subset].double() for table in tables], dim=-1).detach()
    distinct, counts = rows.unique(dim=0, return_counts=True)
    _, point, variants = distinct[:, : x.size(-1)].unique(dim=0, return_inverse=True, return_counts=True)
    kept = distinct.repeat_interleave(torch.where(variants[point] > 1, counts, 1), dim=0)
    return list(kept.split([table.size(-1) for table in tables], dim=-1))
