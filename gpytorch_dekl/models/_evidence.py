"""A kernel's hyperparameters, by the evidence of an exact GP on a sample of rows.

The model is y = f(x) + ε, with f ~ GP(0, s·k) and ε ~ N(0, σ²/w) for a row of precision w. The fit maximises
log p(y) under weak log-normal priors (Rasmussen and Williams, 2006).
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import product
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from .._gpytorch.kernels import KernelSum, centred
from .._gpytorch.parameters import FreeParameters
from .._gpytorch.priors import log_priors
from .._utils.minimize import minimize
from .._utils.random import fill_normal, permutation

# Of the signal's variance. It keeps the Cholesky factor of a smooth kernel in reach.
LEAST_NOISE = 1e-6
# Of the variance of measurements, where few of them cannot show it.
USUAL_NOISE = 0.02
# The prior deviation of the logarithms of the two variances, and of a factor that all length scales share. Each also
# has a factor of its own, with a deviation of 1, so a few columns can stand out from any number of others.
_STDDEV = 1.5
# That of any other parameter of a user's kernel, whose first value may be a mere guess.
_WIDE_STDDEV = 3.0
# Each step of a fit costs the cube of its rows.
_MAX_ROWS = 1000
# They give each parameter's unit to within a factor of two.
_NUM_DRAWS = 4
# The common factor in prior deviations, and the noise's part of the variance. The fit goes on from the best pair: from
# a fixed one, wiggles would pass for noise or noise for wiggles.
_STARTS = tuple(product((0, -1, -2), (0.08, 0.6)))


class KernelFit(NamedTuple):
    """The variances s of the signal, and σ² of the noise ``(K,)``."""

    signal: Tensor
    noise: Tensor


def fit_kernel(
    kernel: Kernel | KernelSum,
    x: Tensor,
    y: Tensor,
    precision: Tensor,
    generator: torch.Generator | None,
    *,
    usual_noise: float = USUAL_NOISE,
    tasks: Tensor | None = None,
    tied: Sequence[int] | None = None,
    lengthscales: Collection[Tensor] = (),
) -> KernelFit:
    """Fit a float64 kernel with a variance of about 1 in place. Its present parameters are the median of their prior.

    Args:
        kernel: k. One of this library has only length scales. A user's comes in a :class:`KernelSum`. Its priors count
            too, and its functions are centred, as their level is free.
        x: Its inputs, ``(N, D)``.
        y: Standardised targets ``(N, T)``, which share the kernel.
        precision: w, with 0 for a missing target: ``(N, T)``, or ``(N, 1)`` if the targets share their noise too.
        generator: The source of the sample.
        usual_noise: The median of the prior of σ². It decides where few rows cannot tell noise from wiggles.
        tasks: Rows of different tasks ``(N,)`` are of independent functions.
        tied: A number from 0 for each parameter. Those with the same number move together.
        lengthscales: Those parameters of a user's kernel that are length scales, and start at the columns' spread.
    """
    # The cubic cost of the sample stays a small part of the linear cost of training. A user's kernel has more to learn.
    is_built_in = not isinstance(kernel, KernelSum)
    size = min(250 + len(x) // 30, _MAX_ROWS) if is_built_in else _MAX_ROWS
    tasks = x.new_zeros(len(x)) if tasks is None else tasks
    x, y, precision, tasks = sample_for_kernel(x, y, precision, tasks[:, None], size=size, generator=generator)
    are_related, parameters = tasks == tasks.mT, FreeParameters(kernel)
    median = parameters.read(like=x)
    is_lengthscale = torch.ones_like(median) if is_built_in else parameters.mask(lengthscales, like=x)
    own_stddev = torch.where(is_lengthscale > 0, 1, _WIDE_STDDEV)
    tied = list(range(len(median)) if tied is None else tied)
    sizes = [1, len(set(tied)), 1, precision.size(-1)]

    def unpack(raw: Tensor) -> tuple[Tensor, KernelFit]:
        common, own, signal, noise = raw.split(sizes)
        signal = (_STDDEV * signal[0]).exp()
        noise = usual_noise * (_STDDEV * noise).exp() + LEAST_NOISE * signal
        return median + _STDDEV * common * is_lengthscale + own_stddev * own[tied], KernelFit(signal, noise)

    def prior(raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the covariance of f, the noise variances, and the log density of the parameters."""
        values, (signal, noise) = unpack(raw)
        with parameters.replaced_by(values):
            covariance = to_dense(kernel.forward(x, x))
            covariance = signal * are_related * covariance if is_built_in else signal * centred(covariance) + 1
            log_prior = sum(log_priors(part, 1) for part in getattr(kernel, "kernels", ())) - 0.5 * raw.square().sum()
        return covariance, (noise / precision.clamp_min(LEAST_NOISE)).where(precision > 0, 1 / LEAST_NOISE), log_prior

    def loss(raw: Tensor) -> Tensor:
        covariance, row_noise, log_prior = prior(raw)
        # Targets that share their noise, as classes do, count as one. Their length scales would overfit otherwise.
        return -gp_evidence(covariance, y, row_noise).sum() * precision.size(-1) / y.size(-1) - log_prior

    def start(common: float, noise: float) -> Tensor:
        """Signal and noise share a variance of 1. Otherwise a start could lose for their sum alone."""
        raw = common, 0, math.log(1 - noise) / _STDDEV, math.log(noise / usual_noise) / _STDDEV
        return torch.cat([x.new_full((size,), value) for size, value in zip(sizes, raw, strict=True)])

    starts = torch.stack([start(*pair) for pair in _STARTS])
    best = starts[torch.stack([loss(raw) for raw in starts]).argmin()]
    if is_built_in:
        best = minimize(loss, best, max_steps=50)
    else:  # The rows may determine a period a thousand times as well as a variance, so each gets its own unit.
        unit = (1 + _fisher_information(prior, best, generator)).rsqrt()
        best = best + unit * minimize(lambda step: loss(best + unit * step), torch.zeros_like(best), max_steps=50)
    values, found = unpack(best)
    parameters.write(values)
    return found


@torch.enable_grad()
def _fisher_information(
    prior: Callable[[Tensor], tuple[Tensor, ...]], raw: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Return each parameter's, as the mean square of the evidence's gradient over targets that the prior draws."""
    raw = raw.detach().requires_grad_()
    covariance, noise, _ = prior(raw)
    noisy = covariance + noise[:, 0].diag_embed()
    with torch.no_grad():
        root = torch.linalg.cholesky_ex(noisy).L
        inverse = torch.cholesky_solve(torch.eye(len(root)).to(root), root)
        draws = fill_normal(root.new_empty(len(root), _NUM_DRAWS), generator)
        solved = torch.linalg.solve_triangular(root.mT, draws, upper=True)  # K⁻¹y, for y = root·draw.
    slopes = [
        torch.autograd.grad(noisy, raw, (each.outer(each) - inverse) / 2, retain_graph=True)[0] for each in solved.mT
    ]
    return torch.stack(slopes).square().mean(0).nan_to_num()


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
