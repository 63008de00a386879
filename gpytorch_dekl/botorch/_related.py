"""What earlier campaigns say of a new one, whose outcomes may have another offset and scale.

Each standardised campaign is a task f(x) = φ(x)ᵀa, with shared features φ and weights a ~ N(μ, Σ), as in ``fit_prior``.
The new one gets the prior mean φᵀμ, and the covariance φᵀ(Σ + μμᵀ/4)φ, whose second term frees that mean's scale.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.random import permutation
from .._utils.scales import are_close, extremes, lower_median, moments
from .._weights import KNOWN
from ..inference import Network, learn_prior
from ..learners import Affine, Concatenated, MLPEnsemble
from ..sklearn import Settings

# The deviation of the weight of the campaigns' mean, round 1. A few rows standardise a new campaign only roughly.
_MEAN_STDDEV = 0.5
# Fewer campaigns than this are cut at random, so that there is something to hold out.
_MIN_TASKS = 4


class RelatedPrior(NamedTuple):
    """A part of the prior of T standardised outcomes.

    Attributes:
        mean: From the inputs to each outcome's mean.
        spread: From the inputs to R features, whose weights are independent.
        stddev: Those weights', ``(T, R)``.
        unexplained: The part of each outcome's variance that all this leaves, ``(T,)``.
        scale: The campaigns' median deviation, ``(T,)``. It is NaN for an outcome that varies in none.
    """

    mean: nn.Module
    spread: nn.Module
    stddev: Tensor
    unexplained: Tensor
    scale: Tensor


@torch.no_grad()
def fit_related(campaigns: Sequence[tuple[Tensor, Tensor]], settings: Settings) -> RelatedPrior | None:
    """Take each one's float64 inputs and outcomes ``(n, T)``. Return ``None`` if no outcome varies in any of them."""
    num_outcomes = campaigns[0][1].size(-1)
    means, spreads, owners, unexplained = [], [], [], campaigns[0][1].new_ones(num_outcomes)
    for outcome in range(num_outcomes):
        if not (tasks := _tasks([(x, y[:, outcome]) for x, y in campaigns], settings.generator)):
            continue
        x, y = map(torch.cat, zip(*tasks, strict=True))
        task = torch.repeat_interleave(y.new_tensor([len(each) for each, _ in tasks]).long())
        options = {"num_learners": 2, "features_per_learner": 3, "activation": nn.SiLU, "dtype": torch.float32}
        learners = MLPEnsemble(x.size(-1), settings.hidden_sizes, generator=settings.generator, **options)  # type: ignore[arg-type]
        network = Network(learners.to(x.device), 1, learners.out_features)
        found = learn_prior(network, x.float(), x, y, task, settings.generator, progress=False)

        features, weights = found.network.double(), found.weights.full_rank()
        own = torch.eye(num_outcomes).to(y)[outcome]
        means.append(nn.Sequential(features, Affine.of(weights.mean[:, None] * own)))
        root = torch.cat([_MEAN_STDDEV * weights.mean[:, None], weights.scale_tril], dim=-1)
        spreads.append(nn.Sequential(features, Affine.of(root)))
        owners.append(own[:, None].expand(-1, root.size(-1)))
        unexplained[outcome] = (found.own + found.noise).clamp_max(1)
    if not means:
        return None
    total = Affine.of(torch.eye(num_outcomes).to(unexplained).repeat(len(means), 1))
    stddev = torch.cat(owners, dim=-1).clamp_min(KNOWN)
    scales = torch.stack([moments(y)[1].masked_fill(are_close(*extremes(y)), torch.nan) for _, y in campaigns])
    mean = nn.Sequential(Concatenated(means), total)
    return RelatedPrior(mean, Concatenated(spreads), stddev, unexplained, lower_median(scales))


def _tasks(campaigns: list[tuple[Tensor, Tensor]], generator: torch.Generator) -> list[tuple[Tensor, Tensor]]:
    """Return the campaigns in which an outcome varies, each in its own units."""
    known = [(x[~y.isnan()], y[~y.isnan(), None]) for x, y in campaigns if not are_close(*extremes(y))]
    tasks = []
    for x, y in known:
        center, scale = moments(y)
        num_parts = min(len(y), -(-_MIN_TASKS // len(known)))
        for rows in permutation(len(y), y.device, generator).tensor_split(num_parts):
            tasks.append((x[rows], ((y - center) / scale)[rows, 0]))
    return tasks
