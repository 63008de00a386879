"""The surrogate's Gaussian process prior: the library's Matérn kernel plus a quadratic trend, the bowl.

    k(x, x') = kernel_variance·matern(x, x') + 1 + bowl_variance·b(x)ᵀb(x') + related(x, x')

b holds the bowl's square and slopes. The scales have log-normal priors, and are set to their posterior mode under the
exact marginal likelihood. A kernel block then stands for the Matérn kernel.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._gpytorch.parameters import FreeParameters
from .._utils.minimize import minimize
from .._weights import LowRankPlusDiagonal
from ..learners import Concatenated
from ..models import LEAST_NOISE, USUAL_NOISE, KernelFeatures, Matern, gp_evidence, sample_for_kernel
from ._related import RelatedPrior
from ._space import Space

# Each update costs the cube of the features. Most carry the variance that the landmarks miss: with many columns or
# levels that is much of it, and noise-free rows can only be followed by many more features than there are rows.
_NUM_LANDMARKS, _NUM_SPREAD = 128, 320
# The landmarks follow the rows and this many random points, so that a few first runs do not confine them.
_NUM_RANDOM_POINTS = 16
# Each step of the fit costs the cube of the rows.
_MAX_ROWS = 500
# The deviation of the noise's logarithm. That of every other scale is 1.
_NOISE_SPREAD = 1.5
# The common length scale and the noise, in prior deviations. The evidence often has two peaks: a smooth function with
# much noise, and a detailed one with little.
_STARTS = ((0, 1), (-2, -1))
# The variance of a bowl's terms for one uniform column of weight 1: 0.8 from the square and 4 from the slope.
_COLUMN_VARIANCE = 4.8


class Bowl(nn.Module):
    """The terms of a·Σ w(z - c)² + b, for any a, b and centre c.

    In many dimensions a stationary kernel is least sure of the corners, and a search spends its budget there. With a
    bowl, one poor corner speaks for the others.

    Attributes:
        weight: w, one for each input.
        offset: The mean of Σ wz² over the search space.
    """

    weight: Tensor
    offset: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.in_features = in_features
        self.register_buffer("weight", torch.zeros(in_features, dtype=torch.float64))
        self.register_buffer("offset", torch.zeros((), dtype=torch.float64))

    def forward(self, z: Tensor) -> Tensor:
        """Map ``(..., N, P)`` to ``(..., N, P + 2)``: a constant, the square, and the slopes."""
        square = (self.weight * z.square()).sum(-1, keepdim=True) - self.offset
        return torch.cat([torch.ones_like(square), square, 2 * self.weight * z], dim=-1)


class Block(NamedTuple):
    """Fixed features, their weights ``(T, F)``, and the mean variance ``(T,)`` that the landmarks miss at the rows."""

    network: nn.Module
    weights: LowRankPlusDiagonal
    missed: Tensor


class NoisyTargets(NamedTuple):
    """Standardised outcomes and their noise, each ``(N, T)``.

    Attributes:
        values: With 0 for a missing one.
        given: The variance that the user knows, or else 0. That of a missing outcome is huge.
        is_learned: Where the user knows none.
    """

    values: Tensor
    given: Tensor
    is_learned: Tensor

    def noise(self, learned: Tensor) -> Tensor:
        """Return each one's variance, given each outcome's learned variance ``(T,)``."""
        return self.given + self.is_learned * learned


class SearchPrior(NamedTuple):
    """The length scales ``(D,)``, and each outcome's variances ``(T,)`` of the kernel, the bowl and the noise.

    What is known from ``related`` campaigns is added, but for its mean.
    """

    lengthscale: Tensor
    kernel_variance: Tensor
    bowl_variance: Tensor
    noise: Tensor
    related: RelatedPrior | None

    def covariance(self, space: Space, inputs: Tensor) -> Tensor:
        """Return that of the noise-free outcomes, ``(T, N, N)``."""
        terms = self._bowl(space)(inputs)
        kernel = Matern(inputs.size(-1)).to(inputs)
        with FreeParameters(kernel).replaced_by(self.lengthscale[space.column].log()):
            smooth = self.kernel_variance[:, None, None] * kernel.forward(inputs, inputs)
        if self.related is not None:
            root = self.related.spread(inputs) * self.related.stddev[:, None]
            smooth = smooth + root @ root.mT
        return smooth + (terms * self._term_variances(terms.size(-1))[:, None]) @ terms.mT

    def block(self, space: Space, inputs: Tensor, widening: Tensor, generator: torch.Generator) -> Block:
        """Return it as features, most exact near the inputs, and weights with variances times ``widening`` ``(T,)``."""
        kernel = Matern(inputs.size(-1)).to(inputs)
        FreeParameters(kernel).write(self.lengthscale[space.column].log())
        sample = torch.cat([inputs, space.draw(_NUM_RANDOM_POINTS, generator)])
        features = KernelFeatures.of_size(kernel, sample, _NUM_LANDMARKS, _NUM_SPREAD, generator)
        smooth = self.kernel_variance[:, None].expand(-1, features.out_features)
        variances = widening[:, None] * torch.cat([smooth, self._term_variances(inputs.size(-1) + 2)], dim=-1)
        parts, stddev = [features, self._bowl(space)], variances.sqrt()
        if self.related is not None:
            parts, stddev = [*parts, self.related.spread], torch.cat([stddev, self.related.stddev], dim=-1)
        weights = LowRankPlusDiagonal.diagonal(torch.zeros_like(stddev), stddev)
        missed = variances[:, 0] * features.nystrom(inputs)[1].mean()
        return Block(Concatenated(parts), weights, missed)

    def _bowl(self, space: Space) -> Bowl:
        """A column bends the bowl as much as it bends the kernel, and all its terms together have a variance of 1."""
        relevance = self.lengthscale**-2
        weight = relevance / (_COLUMN_VARIANCE * relevance.square().sum()).sqrt()
        bowl = Bowl(len(space.column))
        bowl.weight, bowl.offset = weight[space.column], weight.sum()
        return bowl

    def _term_variances(self, num_terms: int) -> Tensor:
        """The constant, which comes first, is as uncertain as one outcome."""
        bends = self.bowl_variance[:, None].expand(-1, num_terms - 1)
        return torch.cat([torch.ones_like(bends[:, :1]), bends], dim=-1)


def fit_search_prior(
    space: Space,
    inputs: Tensor,
    outcomes: NoisyTargets,
    is_flat: Tensor,
    related: RelatedPrior | None,
    generator: torch.Generator,
) -> tuple[SearchPrior, float]:
    """Return the most probable prior, and its loss. Flat outcomes ``(T,)`` keep the median variances, with no noise."""
    num_columns, num_outcomes = space.ends.size(-1), len(is_flat)
    inputs, *parts = sample_for_kernel(inputs, *outcomes, size=_MAX_ROWS, generator=generator)
    outcomes = NoisyTargets(*parts)
    median = 1 if related is None else related.unexplained

    def scales(raw: Tensor) -> SearchPrior:
        common, own, kernel_variance, bowl_variance, noise = raw.split([1, num_columns, *[num_outcomes] * 3])
        return SearchPrior(
            lengthscale=math.sqrt(num_columns) * (common + own).exp(),  # Distances grow as √D.
            kernel_variance=median * kernel_variance.exp(),
            bowl_variance=median * bowl_variance.exp(),
            noise=USUAL_NOISE * (_NOISE_SPREAD * noise).exp() * ~is_flat,
            related=related,
        )

    def loss(raw: Tensor) -> Tensor:
        prior = scales(raw)
        signal = prior.covariance(space, inputs)
        evidence = gp_evidence(signal, outcomes.values, outcomes.noise(prior.noise) + LEAST_NOISE)
        return 0.5 * raw.square().sum() - evidence[~is_flat].sum()

    def start(common: float, noise: float) -> Tensor:
        return inputs.new_tensor([common, *[0] * (num_columns + 2 * num_outcomes), *[noise] * num_outcomes])

    optima = [minimize(loss, start(*each), max_steps=50) for each in _STARTS]
    best = min(optima, key=lambda raw: loss(raw).item())
    return scales(best), loss(best).item()
