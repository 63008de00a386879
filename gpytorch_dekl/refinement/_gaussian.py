"""Gaussian noise: the exact posterior, with scales from the evidence and from leaving out one held-out row at a time.

Inside, the targets are standardised, and each prior variance is a ratio to the noise variance.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.minimize import minimize
from ..likelihoods import noise_margin
from ._blocks import Layout
from ._design import Chunk, Design, Posterior, chunks_of

# A trained mean has fitted some of the noise. This part of it is kept, and the features fit the rest again.
_TRUST, _TRUST_STDDEV = 0.5, 0.5
# The Fourier block keeps this part of the signal's variance. Rows near the data cannot ask for what a gap needs.
_FOURIER_FLOOR = 0.7
_EVIDENCE_STEPS, _FIRST_RATIO = 7, 10.0
# Float32 features cannot resolve less noise than this.
_MIN_NOISE = 1e-8
# Beside the held-out rows, the evidence counts this little: it cannot see that the features have overfitted.
_EVIDENCE_WEIGHT = 0.1


class _Sums(NamedTuple):
    """Products of the features A, the targets y and the offset f, summed over the rows."""

    gram: Tensor
    a_y: Tensor
    a_f: Tensor
    y_y: Tensor
    y_f: Tensor
    f_f: Tensor

    @classmethod
    def of(cls, chunk: Chunk) -> "_Sums":
        a, f, y = chunk
        return cls(a.mT @ a, a.mT @ y, a.mT @ f, (y * y).sum(0), (y * f).sum(0), (f * f).sum(0))

    def residuals(self, trust: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return Aᵀr ``(F, T)`` and rᵀr ``(T,)`` for r = y - trust·f."""
        return self.a_y - trust * self.a_f, self.y_y - 2 * trust * self.y_f + trust**2 * self.f_f


class _Units(NamedTuple):
    """Each ``(T,)``."""

    y_mean: Tensor
    offset_mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, designs: list[Design]) -> "_Units":
        num_rows = sum(design.num_rows for design in designs)
        totals = [torch.stack([chunk.y.double().sum(0), chunk.offset.double().sum(0)]) for chunk in chunks_of(designs)]
        y_mean, offset_mean = torch.stack(totals).sum(0) / num_rows
        squares = torch.stack([(chunk.y - y_mean).square().sum(0) for chunk in chunks_of(designs)]).sum(0)
        return cls(y_mean, offset_mean, (squares / num_rows).sqrt().masked_fill(squares == 0, 1))

    def standardize(self, chunk: Chunk) -> Chunk:
        offset, y = (chunk.offset - self.offset_mean) / self.scale, (chunk.y - self.y_mean) / self.scale
        return Chunk(chunk.features.double(), offset, y)


class _Choice(NamedTuple):
    """For each output: a factor on the prior's ratios, the part of the offset that is kept, and the noise variance."""

    ratio: Tensor
    trust: Tensor
    noise: Tensor


def gaussian_posterior(
    designs: list[Design], checks: Chunk | None, layout: Layout, *, has_learned: bool
) -> tuple[Posterior, Tensor]:
    """Return the posterior and the noise variances ``(T,)``. The ``checks`` are rows of the designs."""
    units, num_rows = _Units.of(designs), sum(design.num_rows for design in designs)
    parts = (_Sums.of(units.standardize(chunk)) for chunk in chunks_of(designs))
    sums = reduce(lambda first, second: _Sums(*map(torch.add, first, second)), parts)
    scales, least_ratio = _block_scales(sums, num_rows, layout, _TRUST if has_learned else 1.0)

    # In this basis the weights are independent, whatever the noise.
    eigenvalues, vectors = torch.linalg.eigh(scales[:, None] * sums.gram * scales)
    rotation = scales[:, None] * vectors
    sums = sums._replace(gram=eigenvalues.clamp_min(0)[:, None], a_y=rotation.mT @ sums.a_y, a_f=rotation.mT @ sums.a_f)
    if checks is not None:
        checks = units.standardize(checks)
        checks = checks._replace(features=checks.features @ rotation)
    choice = _choose(sums, num_rows, checks, least_ratio, has_learned=has_learned)

    variance = choice.ratio / (1 + choice.ratio * sums.gram)
    mean = variance * sums.residuals(choice.trust)[0] * units.scale
    noise = choice.noise * units.scale.square()
    # The outputs share the features, which carry the widest prior.
    prior_stddev = (choice.ratio * noise).max().sqrt()
    posterior = Posterior(
        rotation=rotation * prior_stddev,
        mean=mean.mT / prior_stddev,
        stddev=(variance * noise).sqrt().mT / prior_stddev,
        factor=choice.trust,
        constant=units.y_mean - choice.trust * units.offset_mean,
    )
    return posterior, noise


def _block_scales(sums: _Sums, num_rows: int, layout: Layout, trust: float) -> tuple[Tensor, float]:
    """Return each feature's prior deviation, and the least factor on their squares that keeps the Fourier floor.

    They come from MacKay's fixed point for the two blocks' evidence.
    """
    a_r, r_r = sums.residuals(trust)
    sizes, identity = [layout.num_linear, layout.num_fourier], torch.eye(len(a_r)).to(a_r)
    linear = fourier = _FIRST_RATIO
    for _ in range(_EVIDENCE_STEPS):
        scales = layout.spread(linear, fourier).to(a_r).sqrt()[:, None]
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(identity + scales * sums.gram * scales.mT))
        weights = covariance @ (scales * a_r)
        noise = ((r_r - (weights * scales * a_r).sum(0)) / num_rows).clamp_min(_MIN_NOISE)
        squares = (weights.square() / noise).mean(-1).split(sizes)
        determined = (1 - covariance.diagonal()).split(sizes)
        linear *= (squares[0].sum() / determined[0].sum()).item()
        fourier *= (squares[1].sum() / determined[1].sum()).item()
        floor = _FOURIER_FLOOR * layout.signal / noise.log().mean().exp().item()
        fourier = max(fourier, floor)
        linear, fourier = (min(max(ratio, _MIN_NOISE), 1 / _MIN_NOISE) for ratio in (linear, fourier))
    return layout.spread(linear, fourier).to(a_r).sqrt(), min(1.0, floor / fourier)


def _choose(sums: _Sums, num_rows: int, checks: Chunk | None, least_ratio: float, *, has_learned: bool) -> _Choice:
    """Take the sums in the basis where the Gram matrix is diagonal, and ``gram`` its diagonal ``(F, 1)``."""
    a_r, r_r = sums.residuals(first_trust := _TRUST if has_learned else 1.0)

    def evaluate(raw: Tensor) -> tuple[Tensor, _Choice]:
        log_ratio, step = raw.view(2, -1)
        ratio, trust = least_ratio + log_ratio.exp(), first_trust + has_learned * _TRUST_STDDEV * step
        variance = ratio / (1 + ratio * sums.gram)
        noise = ((r_r - (variance * a_r.square()).sum(0)) / num_rows).clamp_min(_MIN_NOISE)
        loss = num_rows * noise.log() + (ratio * sums.gram).log1p().sum(0)  # Twice the negative log evidence.
        if checks is not None:
            fitted = checks.features @ (variance * sums.residuals(trust)[0])
            unexplained = (1 - checks.features.square() @ variance).clamp_min(_MIN_NOISE)
            squares = (checks.y - trust * checks.offset - fitted).square() / unexplained
            # The evidence's noise counts as one more row.
            noise = ((squares.sum(0) + noise) / (len(squares) + 1)).clamp_min(_MIN_NOISE)
            loss = _EVIDENCE_WEIGHT * loss + (noise / unexplained).log().sum(0)
        return (loss + step.square()).sum(), _Choice(ratio, trust, noise)

    best = minimize(lambda raw: evaluate(raw)[0], a_r.new_zeros(2 * len(r_r)), bound=5.0, max_steps=50)
    choice = evaluate(best)[1]
    margin = noise_margin(num_rows if checks is None else len(checks.y))
    return choice._replace(noise=margin * choice.noise)
