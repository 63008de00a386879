"""Scores of predictive distributions, gathered chunk by chunk.

A number y is judged by where it falls in its prediction, between P(Y < y) and P(Y ≤ y). If the predictions are right,
a point drawn evenly from that stretch is uniform (the probability integral transform; Czado et al., 2009). A label is
judged by the probability of the predicted class, as in the expected calibration error (Guo et al., 2017).
"""

import math
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal

from .._utils.inputs import from_array
from .._utils.random import seeded
from ..likelihoods import without_nan

# The bins of confidence, and the levels of the intervals, over which a calibration error is averaged.
_NUM_BINS = 10
# Values that stand for a distribution with no closed form. Each tail of its 95% interval then has a dozen.
NUM_DRAWS = 512


class Scores(NamedTuple):
    """How well some targets were predicted. It prints as a table. A score that does not apply is ``None``.

    Every score is an average over the targets that are not NaN, of all outputs together.

    Attributes:
        nll: The negative log predictive density, or for labels the log loss, in nats a target.
        rmse: For numbers, the root mean squared error of the predicted mean.
        accuracy: For labels, how often the most probable one is right.
        coverage: For numbers, how often the central 95% interval holds the target. A count at an end of the interval
            is covered in part, so that a right model of counts also scores 0.95.
        calibration_error: For labels, the mean gap between confidence and accuracy, in ten bins of confidence. For
            numbers, that between claimed and observed coverage, at the ten levels from 5% to 95%.
    """

    nll: float
    rmse: float | None
    accuracy: float | None
    coverage: float | None
    calibration_error: float

    @classmethod
    @torch.no_grad()
    def of(cls, prediction: Distribution, y: Tensor | np.ndarray) -> "Scores":
        """Score any of torch's distributions that has the shape of y, such as another library's predictions.

        One with a further first dimension is the even mixture over that.

        Example:
            >>> Scores.of(torch.distributions.Normal(torch.zeros(2), 1.0), torch.tensor([1.0, -1.0])).rmse
            1.0
        """
        tally = Tally()
        tally.add(prediction, from_array(y))
        return tally.scores()

    def __repr__(self) -> str:
        named = {name: value for name, value in self._asdict().items() if value is not None}
        return "\n".join(f"{name:<19}{value:.4g}" for name, value in named.items())


class Tally:
    """The sums from which :class:`Scores` follow. Its memory does not grow with the rows."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = defaultdict(int)

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been added."""
        return not self._sums

    def add(self, prediction: Any, y: Tensor) -> None:
        """Take what :meth:`Scores.of` does."""
        if isinstance(prediction, MultivariateNormal | torch.distributions.MultivariateNormal):  # Each target alone.
            prediction = Normal(prediction.mean, prediction.variance.sqrt())
        shape = prediction.batch_shape + prediction.event_shape
        if y.shape not in (shape, shape[1:]):
            raise ValueError(f"y must have the prediction's shape {tuple(shape)}, got {tuple(y.shape)}.")
        is_known = ~y.isnan()
        if not is_known.any():
            return
        y = without_nan(y) if y.is_floating_point() else y.float()
        # Each of these has the mixture's components first.
        log_densities = prediction.log_prob(y).reshape(-1, *y.shape[: y.dim() - len(prediction.event_shape)])
        log_density = log_densities.logsumexp(0) - math.log(len(log_densities))
        log_density = log_density[is_known.reshape(*log_density.shape, -1).all(-1)]
        if isinstance(prediction, Bernoulli | Categorical):
            probabilities = prediction.probs.reshape(len(log_densities), *y.shape, -1).mean(0)[is_known]
            if isinstance(prediction, Bernoulli):
                probabilities = torch.cat([1 - probabilities, probabilities], dim=-1)
            self._add_labels(log_density, probabilities, y[is_known])
        else:
            mean, below, up_to = _mean_and_ranks(prediction, y, len(log_densities))
            self.add_numbers(log_density, (y - mean)[is_known], below[is_known], up_to[is_known])

    def add_numbers(self, log_density: Tensor, errors: Tensor, below: Tensor, up_to: Tensor) -> None:
        """Take each target's log density, the error of its mean, P(Y < y) and P(Y ≤ y), all ``(N,)``."""
        levels, observed = coverage_by_level(below, up_to, _NUM_BINS)
        self._add(log_density, len(errors), observed - levels)
        self._sums["squares"] += errors.double().square().sum()
        self._sums["covered"] += len(errors) * observed[-1]

    def scores(self) -> Scores:
        """Return the scores of all that was added."""
        if not (count := self._sums["count"]):
            raise ValueError("Every target is NaN, so there is nothing to score.")
        means = {name: total / count for name, total in self._sums.items()}
        nll, error = float(means["nll"]), float(means["gaps"].abs().mean())
        if "right" in means:
            return Scores(nll, None, float(means["right"]), None, error)
        return Scores(nll, float(means["squares"]) ** 0.5, None, float(means["covered"]), error)

    def _add_labels(self, log_density: Tensor, probabilities: Tensor, labels: Tensor) -> None:
        confidence, predicted = probabilities.double().max(-1)
        is_right = (predicted == labels).double()
        bins = (_NUM_BINS * confidence).long().clamp_max(_NUM_BINS - 1)
        gaps = confidence.new_zeros(_NUM_BINS).index_add(0, bins, is_right - confidence)
        self._add(log_density, len(labels), _NUM_BINS * gaps / len(labels))
        self._sums["right"] += is_right.sum()

    def _add(self, log_density: Tensor, count: int, gaps: Tensor) -> None:
        """The calibration error is the mean size of the gaps, once they are averaged over all targets."""
        self._sums["count"] += count
        self._sums["nll"] -= log_density.double().sum()
        self._sums["gaps"] += count * gaps


def coverage_by_level(below: Tensor, up_to: Tensor, num_levels: int) -> tuple[Tensor, Tensor]:
    """Return evenly spread levels, and how often central intervals of those hold the targets.

    The arguments are P(Y < y) and P(Y ≤ y). A target with a mass of its own is covered as far as that mass lies inside.
    """
    below, up_to = below.flatten().double(), up_to.flatten().double()
    levels = (torch.arange(num_levels).to(below) + 0.5) / num_levels
    low, high = (0.5 - levels / 2).unsqueeze(-1), (0.5 + levels / 2).unsqueeze(-1)
    overlap = (up_to.minimum(high) - below.maximum(low)).clamp_min(0) / (up_to - below)
    return levels, torch.where(up_to > below, overlap, (low <= below) & (below <= high)).mean(-1)


def _mean_and_ranks(prediction: Distribution, y: Tensor, num_components: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, P(Y < y) and P(Y ≤ y). What the distribution has no formula for comes from draws."""

    def average(values: Tensor) -> Tensor:
        return values.reshape(-1, *y.shape).double().mean(0)

    @cache
    def draws() -> Tensor:
        with seeded(0, y.device):
            return prediction.sample((math.ceil(NUM_DRAWS / num_components),))

    try:
        mean = average(prediction.mean)
    except NotImplementedError:
        mean = average(draws())
    try:
        below = up_to = average(prediction.cdf(y))
    except NotImplementedError:
        below, up_to = average(draws() < y), average(draws() <= y)
    return mean, below, up_to
