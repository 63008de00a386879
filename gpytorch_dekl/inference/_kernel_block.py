"""The kernel block of a data set, and the posterior on that block alone.

By default k is a Matérn with a length scale for each column. With landmarks Z, its Nyström features are
φ(x) = K(Z, Z)^(-1/2)·k(Z, x), and they miss the variance k(x, x) - |φ(x)|².
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._files import as_described
from .._gpytorch.kernels import KernelSum
from .._utils.memory import CHUNK_ROWS
from .._utils.scales import moments
from ..likelihoods import LikelihoodParameters, Response
from ..models import (
    MAX_OWN_COVARIANCES,
    MIN_GAIN,
    USUAL_NOISE,
    Design,
    KernelFeatures,
    KernelFit,
    Matern,
    Posterior,
    Prior,
    fit_kernel,
    store,
)
from ._given_kernels import check_covariance, normalize, start_kernel
from ._hyperparameters import Sample, fit_posterior

# A column's effect is first judged by the targets' means in this many of its quantile ranges.
_NUM_BINS = 8
# Labels and counts are noisy by nature, and do not show their latent function's variance. These are the first guesses.
_NOISE_BEHIND_A_LINK, _VARIANCE_BEHIND_A_LINK = 0.5, 2.0


class GivenKernel(NamedTuple):
    """A kernel that is still to be fitted, and whether rows' inputs may be its landmarks."""

    kernel: KernelSum
    keeps_rows: bool


def fit_kernel_block(
    design: Design,
    likelihood: LikelihoodParameters,
    sample: Sample,
    fitted: Tensor,
    generator: torch.Generator,
    *,
    min_gain: float = MIN_GAIN,
    origins: Sequence[int] | None = None,
    given: GivenKernel | None = None,
) -> tuple[KernelFeatures, Posterior]:
    """Fit a kernel, turn it into features, and infer their weights.

    Args:
        design: The rows, with standardised columns in place of features.
        likelihood: Its parameters.
        sample: The rows that choose the prior of the weights.
        fitted: The rows whose targets the kernel may see.
        generator: The source of all draws.
        min_gain: See :meth:`KernelFeatures.around`.
        origins: For each column, the number of the variable that it encodes. Each variable has one length scale.
        given: What takes the place of the Matérn. The columns are then in its own units.
    """
    response = likelihood.response
    rows, sampled = _Targets.of(design.take(fitted), response), design.take(sample.rows).features
    if given is None:
        kernel, (signal, noise) = _fit_matern(rows, origins, generator)
        block = KernelFeatures.around(kernel, sampled, noise.min() / signal, generator, min_gain)
    else:
        signal, noise = _fit_given(given.kernel, rows, generator)
        block = KernelFeatures.of_any(
            given.kernel, sampled, noise.min() / signal, generator, keeps_rows=given.keeps_rows
        )

    by_chunk = (block.nystrom(rows.features) for rows in design.chunks())
    features, missed = store([part.to(design.features.dtype) for part in parts] for parts in by_chunk)
    design = design._replace(features=features, missed=missed.to(design.y))
    variance = signal if response.is_real else torch.full_like(signal, _VARIANCE_BEHIND_A_LINK)
    first = Prior.of(likelihood, design.y, [features.size(-1)], variance, likelihood.start(noise))
    posterior = fit_posterior(design, first, sample)
    block.exponent = posterior.prior.exponent
    return block, posterior


class _Targets(NamedTuple):
    """What an exact GP is fitted to: columns, standardised numbers that stand for the targets, and their precisions."""

    x: Tensor
    y: Tensor
    precision: Tensor
    usual_noise: float

    @classmethod
    def of(cls, rows: Design, response: Response) -> "_Targets":
        numbers, precision = response.as_numbers(rows.y, rows.offset), rows.weight
        if response.is_gaussian:
            precision = precision * response.curvature(rows.y, rows.offset)
        elif response.is_elementwise:
            precision = precision * ~numbers.isnan()
        center, scale = moments(numbers)
        if precision.size(-1) < numbers.size(-1):  # A rare class must not count as much as a common one.
            scale = scale.square().mean().sqrt()
        precision = (precision * (precision > 0).sum(0) / precision.sum(0)).nan_to_num()
        if precision.size(-1) > MAX_OWN_COVARIANCES:
            precision = precision.mean(-1, keepdim=True)
        usual_noise = USUAL_NOISE if response.is_real else _NOISE_BEHIND_A_LINK
        return cls(rows.features, ((numbers - center) / scale).nan_to_num(), precision, usual_noise)


def _fit_matern(rows: _Targets, origins: Sequence[int] | None, generator: torch.Generator) -> tuple[Matern, KernelFit]:
    x, y, precision, usual_noise = rows
    kernel, variable = Matern(x.size(-1)).to(x), torch.tensor(origins or range(x.size(-1)), device=x.device)
    relevance = _relevance(x[:CHUNK_ROWS], y[:CHUNK_ROWS], variable)
    kernel.lengthscale = len(relevance) ** 0.5 / relevance[variable]
    return kernel, fit_kernel(kernel, x, y, precision, generator, usual_noise=usual_noise, tied=origins)


def _fit_given(kernel: KernelSum, rows: _Targets, generator: torch.Generator) -> KernelFit:
    """Fit it in place, and leave it with a variance of 1, and in a form that a state can describe."""
    x, y, precision, usual_noise = rows
    lengthscales = start_kernel(kernel.to(x.device), x, y)
    check_covariance(kernel, x)
    signal, noise = fit_kernel(kernel, x, y, precision, generator, usual_noise=usual_noise, lengthscales=lengthscales)
    first: Any = kernel.kernels[0]
    first.kernels[0] = as_described(first.kernels[0]).to(x.device)
    return KernelFit(signal * normalize(kernel, x), noise)


def _relevance(x: Tensor, targets: Tensor, variable: Tensor) -> Tensor:
    """Return how much the targets vary with each variable alone, over that of a typical one.

    From equal length scales, a search may never find the few columns among hundreds that matter.
    """
    bins = x.argsort(0).tensor_split(min(_NUM_BINS, len(x)))
    ratio = torch.stack([targets[rows].sum(0).square().mean(-1) / len(rows) for rows in bins]).mean(0)
    ratio = ratio.new_zeros(int(variable.max()) + 1).index_add(0, variable, ratio) / variable.bincount()
    ratio = ratio.clamp_min(1)  # That is what chance gives.
    return (ratio / ratio.median()).sqrt()
