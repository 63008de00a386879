"""The kernel block of a data set, and the posterior on that block alone.

The kernel k is a Matérn with a length scale for each column. With landmarks Z, its Nyström features are
φ(x) = K(Z, Z)^(-1/2)·k(Z, x), and they miss the variance k(x, x) - |φ(x)|².
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.memory import CHUNK_ROWS
from .._utils.scales import moments
from ..likelihoods import LikelihoodParameters, Response
from ..models import MIN_GAIN, USUAL_NOISE, KernelFeatures, KernelFit, Matern, fit_kernel
from ._design import Design, store
from ._hyperparameters import Sample, fit_posterior
from ._posterior import MAX_OWN_COVARIANCES, Posterior, Prior

# A column's effect is first judged by the targets' means in this many of its quantile ranges.
_NUM_BINS = 8
# Labels and counts are noisy by nature, and do not show their latent function's variance. These are the first guesses.
_NOISE_BEHIND_A_LINK, _VARIANCE_BEHIND_A_LINK = 0.5, 2.0


def fit_kernel_block(
    design: Design,
    likelihood: LikelihoodParameters,
    sample: Sample,
    fitted: Tensor,
    generator: torch.Generator,
    *,
    min_gain: float = MIN_GAIN,
    origins: Sequence[int] | None = None,
) -> tuple[KernelFeatures, Posterior]:
    """Fit a Matérn kernel, turn it into features, and infer their weights.

    Args:
        design: The rows, with standardised columns in place of features.
        likelihood: Its parameters.
        sample: The rows that choose the prior of the weights.
        fitted: The rows whose targets the kernel may see.
        generator: The source of all draws.
        min_gain: See :meth:`KernelFeatures.around`.
        origins: For each column, the number of the variable that it encodes. Each variable has one length scale.
    """
    response = likelihood.response
    kernel, (signal, noise) = _fit_matern(design.take(fitted), response, origins, generator)
    block = KernelFeatures.around(kernel, design.take(sample.rows).features, noise.min() / signal, generator, min_gain)

    by_chunk = (block.nystrom(rows.features) for rows in design.chunks())
    features, missed = store([part.to(design.features.dtype) for part in parts] for parts in by_chunk)
    design = design._replace(features=features, missed=missed.to(design.y))
    variance = signal if response.is_real else torch.full_like(signal, _VARIANCE_BEHIND_A_LINK)
    first = Prior.of(likelihood, design.y, [block.num_landmarks], variance, likelihood.start(noise))
    posterior = fit_posterior(design, first, sample)
    block.exponent = posterior.prior.exponent
    return block, posterior


def _fit_matern(
    rows: Design, response: Response, origins: Sequence[int] | None, generator: torch.Generator
) -> tuple[Matern, KernelFit]:
    """Fit an exact GP to what stands for the targets."""
    x, numbers = rows.features, response.as_numbers(rows.y, rows.offset)
    precision = rows.weight * response.curvature(rows.y, rows.offset) if response.is_gaussian else rows.weight
    center, scale = moments(numbers)
    if precision.size(-1) < numbers.size(-1):  # A rare class must not count as much as a common one.
        scale = scale.square().mean().sqrt()
    precision = (precision * (precision > 0).sum(0) / precision.sum(0)).nan_to_num()
    if precision.size(-1) > MAX_OWN_COVARIANCES:
        precision = precision.mean(-1, keepdim=True)
    targets, kernel = ((numbers - center) / scale).nan_to_num(), Matern(x.size(-1)).to(x)
    variable = torch.tensor(origins or range(x.size(-1)), device=x.device)
    relevance = _relevance(x[:CHUNK_ROWS], targets[:CHUNK_ROWS], variable)
    kernel.lengthscale = len(relevance) ** 0.5 / relevance[variable]
    usual_noise = USUAL_NOISE if response.is_real else _NOISE_BEHIND_A_LINK
    return kernel, fit_kernel(kernel, x, targets, precision, generator, usual_noise=usual_noise, tied=origins)


def _relevance(x: Tensor, targets: Tensor, variable: Tensor) -> Tensor:
    """Return how much the targets vary with each variable alone, over that of a typical one.

    From equal length scales, a search may never find the few columns among hundreds that matter.
    """
    bins = x.argsort(0).tensor_split(min(_NUM_BINS, len(x)))
    ratio = torch.stack([targets[rows].sum(0).square().mean(-1) / len(rows) for rows in bins]).mean(0)
    ratio = ratio.new_zeros(int(variable.max()) + 1).index_add(0, variable, ratio) / variable.bincount()
    ratio = ratio.clamp_min(1)  # That is what chance gives.
    return (ratio / ratio.median()).sqrt()
