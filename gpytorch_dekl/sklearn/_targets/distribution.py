"""A regressor's predictive distribution, under SciPy's names.

It is a mixture of point masses at values v and the bulk: P(Y ≤ y) = Σ π·1[v ≤ y] + (1 - Σ π)·P(bulk ≤ y).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .observation import Moments, ObservationModel

# The normal score that stands for the probabilities 0 and 1.
_INFINITE_SCORE = 1e300


class TargetDistribution:
    """One distribution for each row and target, like a frozen one of ``scipy.stats``.

    Its shape is ``(N,)`` or ``(N, T)``, and every argument broadcasts against that.
    """

    # Inside, values are (T, S, N) for S arguments of each row, and the point masses' (A, T, 1, N).
    def __init__(self, observation: ObservationModel, moments: Moments) -> None:
        self._outcome, self._moments = observation.outcome, moments
        self._shape = targets_last(moments.mean).shape
        self._latent = moments.latent_mean[:, None], moments.latent_stddev[:, None]
        self._values = observation.mass_values[..., None, None]
        self._probabilities = moments.mass_probabilities.unsqueeze(-2)
        self._bulk_share = 1 - self._probabilities.sum(0)

    def mean(self) -> np.ndarray:
        """Return the means."""
        return targets_last(self._moments.mean.clone())

    def var(self) -> np.ndarray:
        """Return the variances."""
        return targets_last(self._moments.variance.clone())

    def std(self) -> np.ndarray:
        """Return the standard deviations."""
        return np.sqrt(self.var())

    def cdf(self, y: Any) -> np.ndarray:
        """Return P(Y ≤ y)."""
        y, shape = self._align(y)
        return _restore(self._probability_up_to(y), shape)

    def sf(self, y: Any) -> np.ndarray:
        """Return P(Y > y)."""
        y, shape = self._align(y)
        return _restore(self._bulk_share * _normal_cdf(-self._score(y)) + self._mass_where(self._values > y), shape)

    def ppf(self, q: Any) -> np.ndarray:
        """Return the quantiles at the probabilities ``q``."""
        q, shape = self._align(q)
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError(f"Probabilities must be from 0 to 1, got {q[~((q >= 0) & (q <= 1))][0].item()}.")
        y = self._quantiles(q)
        # Where q is exactly a count's cdf, the inverse lands halfway to the next count, and may be rounded up.
        previous = y - self._outcome.support(y)[2]
        return _restore(previous.where((q > 0) & (self._probability_up_to(previous) >= q), y), shape)

    def logpdf(self, y: Any) -> np.ndarray:
        """Return the log density. At a count, or at a value that holds a mass, it is the log probability."""
        y, shape = self._align(y)
        in_bulk = self._outcome.log_prob(*self._latent, y) + self._bulk_share.log()
        at_mass = self._mass_where(self._values == y)
        return _restore(torch.where(at_mass > 0, at_mass.log(), in_bulk), shape)

    def rvs(self, size: int | tuple[int, ...] | None = None, random_state: Any = None) -> np.ndarray:
        """Draw independent values. As in SciPy, ``size`` is the whole shape, such as ``(100, N)``."""
        shape = self._shape if size is None else tuple(np.atleast_1d(size).tolist())
        if np.broadcast_shapes(shape, self._shape) != shape:
            raise ValueError(f"size must end in the distribution's shape, as {(100, *self._shape)} does; got {size}.")
        return self.ppf(np.random.default_rng(random_state).random(shape))

    def _at_scores(self, scores: Tensor) -> Tensor:
        """Return the quantiles at standard normal scores ``(T, S, N)``."""
        return self._quantiles(_normal_cdf(scores))

    def _probability_up_to(self, y: Tensor) -> Tensor:
        return self._bulk_share * _normal_cdf(self._score(y)) + self._mass_where(self._values <= y)

    def _quantiles(self, q: Tensor) -> Tensor:
        """The least y that gathers q: from the bulk alone, or from a far value, those below it and the bulk."""
        y = self._bulk_quantiles(q / self._bulk_share)
        for value in self._values:
            remainder = q - self._mass_where(self._values <= value)
            from_bulk = self._bulk_quantiles(remainder / self._bulk_share).masked_fill(remainder <= 0, -torch.inf)
            y = y.minimum(from_bulk.maximum(value).masked_fill(self._mass_where(self._values == value) == 0, torch.inf))
        return y

    def _bulk_quantiles(self, q: Tensor) -> Tensor:
        y = self._outcome(*self._latent, torch.special.ndtri(q.clamp(0, 1)).clamp(-_INFINITE_SCORE, _INFINITE_SCORE))
        lower, upper, _ = self._outcome.support(y)
        y = torch.where(q == 0, lower, torch.where(q == 1, upper, y))
        return y.masked_fill(~(q <= 1), torch.inf)

    def _score(self, y: Tensor) -> Tensor:
        return self._outcome.interval(*self._latent, y)[1]

    def _mass_where(self, is_counted: Tensor) -> Tensor:
        return (self._probabilities * is_counted).sum(0)

    def _align(self, values: Any) -> tuple[Tensor, tuple[int, ...]]:
        """Return the values as ``(T, S, N)``, and the shape that they broadcast to."""
        values = np.asarray(values, dtype=np.float64)
        try:
            values = np.broadcast_to(values, np.broadcast_shapes(values.shape, self._shape))
        except ValueError:
            raise ValueError(
                f"The shape {values.shape} does not broadcast with the distribution's, {self._shape}. Put several "
                f"values for each row in front, as in {(3, *[1] * len(self._shape))}."
            ) from None
        by_argument = self._moments.mean.new_tensor(values).reshape(-1, *self._moments.mean.mT.shape)  # (S, N, T)
        return by_argument.movedim(-1, 0).contiguous(), values.shape


def targets_last(values: Tensor) -> np.ndarray:
    """Move the dimension of targets from first to last, and drop it if there is one target."""
    return values.movedim(0, -1).squeeze(-1).cpu().numpy()


def _restore(values: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    return values.movedim(0, -1).reshape(shape).cpu().numpy()


def _normal_cdf(score: Tensor) -> Tensor:
    return torch.special.log_ndtr(score).exp()  # Torch's ndtr rounds the far tail to 0.
