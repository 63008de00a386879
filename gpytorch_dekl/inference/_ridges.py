"""Ridge regressions on fixed features, which join the members: one linear, and one that knows distance."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.random import fill_normal, permutation
from .._utils.sources import CHUNK_SIZE
from .._weights import KNOWN, BlocksPlusLowRank, FullRank, Gaussian, Gram, LowRankPlusDiagonal, Spectrum
from ..learners import Affine, Concatenated, FourierFeatures
from ..models import FittedKernel, fit_kernel
from ..training import Folds

# More columns than this are blended at random, as the weights' covariance grows with their square.
_MAX_LINEAR_FEATURES = 128
# The kernel needs about this many rows, however few the groups are.
_MIN_KERNEL_ROWS = 50
# For features whose squares sum to about 1: from an exact fit to none at all.
PENALTIES = torch.logspace(-4, 3, 15, dtype=torch.float64)[:, None]


class LinearModel(NamedTuple):
    """Fixed features, and their weights ``(T, F)``."""

    network: nn.Module
    weights: Gaussian


class Ridge(NamedTuple):
    """A network, its weights ``(T, F)``, and the latent means and variances ``(M, T)`` at the held-out rows."""

    network: nn.Module
    weights: Gaussian
    mean: Tensor
    variance: Tensor

    @property
    def model(self) -> LinearModel:
        """Without the held-out rows."""
        return LinearModel(self.network, self.weights)

    def along(self, slope: Tensor, shift: Tensor) -> "Ridge":
        """Return the regression of ``slope`` times the targets plus ``shift`` ``(T,)``, a constant's known weight."""
        width = next(
            layer.in_features for layer in self.network.modules() if isinstance(layer, Affine | FourierFeatures)
        )
        network = Concatenated([self.network, Affine.of(shift.new_zeros(width, 1), shift.new_ones(1))])
        weights = BlocksPlusLowRank.of(self.weights.times(slope)).followed_by(
            shift[:, None], shift.new_full((1,), KNOWN)
        )
        return Ridge(network, weights, slope * self.mean + shift, slope.square() * self.variance)


def linear_features(x: Tensor, generator: torch.Generator) -> Affine:
    """Return a map from standardised columns ``(N, D)`` to features of total variance 1, and a constant."""
    width = x.size(-1)
    blend = torch.eye(width).to(x)
    if width > _MAX_LINEAR_FEATURES:
        blend = torch.linalg.qr(fill_normal(x.new_empty(width, _MAX_LINEAR_FEATURES), generator)).Q
    weight = nn.functional.pad(blend / blend.size(-1) ** 0.5, (0, 1))
    return Affine.of(weight, nn.functional.pad(x.new_ones(1), (blend.size(-1), 0)))


def kernel_for(x: Tensor, y: Tensor, precision: Tensor, folds: Folds, generator: torch.Generator) -> FittedKernel:
    """Fit a kernel to as few rows of each group as will do. From all of them, it would learn to tell groups apart."""
    rows = permutation(len(x), x.device, generator)
    if folds.groups is not None:
        ordered, by_group = folds.groups[rows].sort(stable=True)
        rank = torch.arange(len(x), device=x.device) - torch.searchsorted(ordered, ordered)
        rows = rows[by_group][rank < _MIN_KERNEL_ROWS / folds.num_units]
    return fit_kernel(x[rows], y[rows], precision[rows] / precision.mean(), generator)


@torch.no_grad()
def fit_ridge(network: nn.Module, x: Tensor, y: Tensor, precision: Tensor, folds: Folds, noise: Tensor | None) -> Ridge:
    """Regress standardised targets on fixed features, whole and without each fold.

    Args:
        network: The features.
        x: Its inputs, ``(N, D)``.
        y: The targets, ``(N, T)``.
        precision: Each target's own, ``(N, T)``, with 0 for a missing one. Or one for all of them, ``(N, 1)``.
        folds: What to leave out.
        noise: The noise variances ``(T,)`` under a standard prior. By default the held-out rows choose both.
    """
    if precision.size(-1) < y.size(-1):  # The targets share a basis in which their weights are independent.
        spectrum, penalty, noise, mean, variance = _regress(network, x, y, precision[:, 0], folds, noise)
        stddev = (spectrum.variances(penalty) * noise).sqrt().expand(-1, y.size(-1))
        diagonal = LowRankPlusDiagonal.diagonal(spectrum.weights(penalty).mT, stddev.mT)
        return Ridge(nn.Sequential(network, Affine.of(spectrum.basis)), diagonal, mean, variance)
    posteriors, moments = [], []
    for place in range(y.size(-1)):
        own = None if noise is None else noise[[place]]
        spectrum, penalty, own, *held_out = _regress(network, x, y[:, [place]], precision[:, place], folds, own)
        posteriors.append(spectrum.posterior(penalty, own))
        moments.append(torch.stack(held_out))
    weights = FullRank(torch.cat([q.mean for q in posteriors]), torch.cat([q.scale_tril for q in posteriors]))
    return Ridge(network, weights, *torch.cat(moments, dim=-1))


class _Regression(NamedTuple):
    spectrum: Spectrum
    penalty: Tensor
    noise: Tensor
    mean: Tensor
    variance: Tensor


def _regress(
    network: nn.Module, x: Tensor, y: Tensor, precision: Tensor, folds: Folds, noise: Tensor | None
) -> _Regression:
    precision = precision / precision[precision > 0].mean()

    def gram(rows: Tensor) -> Gram:
        return Gram.total(Gram.of(network(x[chunk]), y[chunk], precision[chunk]) for chunk in rows.split(CHUNK_SIZE))

    whole = gram(torch.arange(len(x), device=x.device))
    penalties = PENALTIES.to(x.device) if noise is None else noise[None]
    means, variances = [], []
    for rows in folds.parts():
        spectrum = Spectrum(Gram(*map(torch.sub, whole, gram(rows))))
        mean, variance = spectrum.predict(spectrum.rotate(network(x[rows])), penalties)
        means.append(mean)
        # The ridge that predicts has seen this fold too, and its variance goes as one over its rows.
        variances.append(variance * (1 - len(rows) / len(x)))
    mean, variance = torch.cat(means, dim=-2), torch.cat(variances, dim=-2)  # (P, M, T)
    weight = precision[folds.held_out]
    errors = weight @ (y[folds.held_out] - mean).square() / weight.count_nonzero()  # (P, T)
    best = errors.sum(-1).argmin()
    mean = mean[best]
    if noise is None:
        noise = errors[best]
    else:  # Akaike's correction: a given noise comes with length scales that have seen these rows.
        optimism = 1 + 2 * x.size(-1) / max(folds.effective_rows(), min(len(x), _MIN_KERNEL_ROWS))
        mean = y[folds.held_out].lerp(mean, optimism**0.5)
    return _Regression(Spectrum(whole), penalties[best], noise, mean, (noise * variance[best]).expand_as(mean))
