"""Gaussian noise: the exact posterior, with scales from the evidence and from leaving out one held-out row at a time.

Inside, the targets are standardised, and each prior variance is a ratio to the noise variance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.minimize import minimize
from .._weights import Gram, Spectrum
from ..likelihoods import tail_margin
from ._calibration import HeldOut, calibrate_noise
from ._design import Chunk, Design, Posterior
from ._features import Layout

# A trained mean has fitted some of the noise. This part of it is kept, and the features fit the rest again.
TRUST, _TRUST_STDDEV = 0.5, 0.5
# The Fourier block keeps this part of the signal's variance. Rows near the data cannot ask for what a gap needs.
_FOURIER_FLOOR = 0.7
# The scales move slowly after this many steps, and a common factor on them is chosen afterwards.
_EVIDENCE_STEPS = 7
# Float32 features cannot resolve less noise than this.
_MIN_NOISE = 1e-8
# Where a model that is blind to the network errs more than held-out rows show, its error counts as this many of them.
_BLIND_ROWS = 10


class _Units(NamedTuple):
    """The means of the targets and of the offset, and the targets' deviation, without what is known: ``(T,)``."""

    y_mean: Tensor
    offset_mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, design: Design) -> "_Units":
        totals = [torch.stack(_unknown(chunk)).sum(1) for chunk in design]
        y_mean, offset_mean = torch.stack(totals).sum(0) / len(design)
        squares = torch.stack([(_unknown(chunk)[0] - y_mean).square().sum(0) for chunk in design]).sum(0)
        return cls(y_mean, offset_mean, (squares / len(design)).sqrt().masked_fill(squares == 0, 1))

    def targets(self, chunk: Chunk, trust: float) -> Tensor:
        """Return ``(n, 2T)``: the residuals y - trust·f, and then the offset f.

        A ridge fit is linear in its targets, so these two give that of any other trust.
        """
        y, offset = _unknown(chunk)
        offset, y = (offset - self.offset_mean) / self.scale, (y - self.y_mean) / self.scale
        return torch.cat([y - trust * offset, offset], dim=-1)


def _unknown(chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Return the targets and the offset, less the known mean."""
    return chunk.y.double() - chunk.known, chunk.offset.double() - chunk.known


class _Choice(NamedTuple):
    """For each output: the penalty, how much more of the offset is kept than at first, and the noise variance."""

    penalty: Tensor
    extra_trust: Tensor
    noise: Tensor

    def combine(self, values: Tensor) -> Tensor:
        """Turn anything ``(..., 2T)`` that is linear in :meth:`_Units.targets` into its value at the chosen trust."""
        of_residuals, of_offset = values.chunk(2, dim=-1)
        return of_residuals - self.extra_trust * of_offset


def gaussian_posterior(
    design: Design, held_out: Design, layout: Layout, generator: torch.Generator, *, has_learned: bool, keep_mean: bool
) -> tuple[Posterior, Tensor]:
    """Return the posterior and the noise variances ``(T,)``. The ``held_out`` rows are in the design, or are none."""
    units, first_trust = _Units.of(design), TRUST if has_learned else 1.0
    blind_error = blind_noise = torch.full_like(units.scale, _MIN_NOISE)
    if layout.is_flattered:
        blind_error, blind_noise = _blind_fit(design.blind(layout.num_linear - 1), units, layout, generator)
    least_noise = torch.full_like(units.scale, _MIN_NOISE) if held_out else blind_noise

    gram = Gram.total(Gram.of(chunk.features, units.targets(chunk, first_trust)) for chunk in design)
    of_residuals = gram._replace(cross=gram.cross.chunk(2, dim=-1)[0], squares=gram.squares.chunk(2)[0])
    scales, least_ratio, _ = block_scales(of_residuals, layout, least_noise)
    spectrum, checks = Spectrum(gram, scales), (held_out or design).sample(generator)
    rotated, targets = spectrum.rotate(checks.features), units.targets(checks, first_trust)
    choice = _choose(spectrum, (rotated, targets) if held_out else None, least_ratio, least_noise, has_learned)

    predicted, variance = spectrum.leave_one_out(rotated, targets, choice.penalty.repeat(2))
    spread = 1 + variance.chunk(2, dim=-1)[0]
    errors = choice.combine(targets - predicted)
    if keep_mean:
        own_errors = (checks.y - checks.offset).double() / units.scale
        # With no held-out rows, the mean is only known to lie this near to the one that was fitted again.
        blind_error = blind_error + (not held_out) * (own_errors - errors).square().mean(0)
        errors = own_errors
    noise = _calibrated(errors, spread, choice.noise) if held_out else choice.noise
    blind_share = _BLIND_ROWS / (_BLIND_ROWS + len(held_out))
    noise = noise * (blind_error / spread.mean(0) / noise).clamp_min(1) ** blind_share
    squares = errors.square() / spread
    noise = noise * tail_margin(squares.mean(0), squares.square().mean(0), len(squares)) * units.scale.square()

    mean = choice.combine(spectrum.weights(choice.penalty.repeat(2))) * units.scale
    trust = first_trust + choice.extra_trust
    # The outputs share the features, which carry the widest prior.
    prior_stddev = (noise / choice.penalty).max().sqrt()
    posterior = Posterior(
        rotation=spectrum.basis * prior_stddev,
        mean=mean.mT / prior_stddev,
        stddev=(spectrum.variances(choice.penalty) * noise).sqrt().mT / prior_stddev,
        factor=trust,
        constant=units.y_mean - trust * units.offset_mean,
    )
    return posterior.with_the_offset_as_mean() if keep_mean else posterior, noise


def _blind_fit(design: Design, units: _Units, layout: Layout, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the mean squared error and the noise ``(T,)`` of the Fourier block alone, which no network flatters."""

    def y(chunk: Chunk) -> Tensor:
        return units.targets(chunk, 0).chunk(2, dim=-1)[0]

    spectrum, rows = Spectrum(Gram.total(Gram.of(each.features, y(each)) for each in design)), design.sample(generator)
    penalties = torch.logspace(-5, 2, 22).to(units.scale)[:, None]
    mean, variance = spectrum.leave_one_out(spectrum.rotate(rows.features), y(rows), penalties)
    # Akaike's correction, since the length scales have seen these rows.
    squares = (1 + 2 * layout.num_scales / len(design)) * (y(rows) - mean).square()  # (P, n, T)
    error, best = squares.mean(1).min(0)
    return error, (squares / (1 + variance)).mean(1).gather(0, best[None])[0].clamp_min(_MIN_NOISE)


def _calibrated(errors: Tensor, spread: Tensor, noise: Tensor) -> Tensor:
    """Return the calibrated noise ``(T,)``, from errors ``(n, T)`` whose variance should be noise·spread."""
    weight, zeros = errors.new_full((len(errors),), 1 / len(errors)), errors.new_zeros(len(errors))
    by_output = zip(errors.mT, (noise * (spread - 1)).mT, strict=True)
    held_out = (HeldOut(error[None], variance[None], weight, len(errors)) for error, variance in by_output)
    variances = torch.stack([calibrate_noise(each, zeros, zeros).variance for each in held_out], dim=-1)
    return (variances / spread).mean(0).clamp_min(_MIN_NOISE)


class BlockScales(NamedTuple):
    """Each feature's prior deviation over the noise's, the least factor on their squares, and that noise variance."""

    scales: Tensor
    least_ratio: float
    noise: Tensor


def block_scales(gram: Gram, layout: Layout, least_noise: Tensor | float = _MIN_NOISE) -> BlockScales:
    """Find the blocks' most probable scales by MacKay's fixed point. A Cholesky factor is quicker than a spectrum."""
    cross, squares = gram.cross, gram.squares
    sizes, identity = [layout.num_linear, layout.num_fourier], torch.eye(len(cross)).to(cross)
    linear = fourier = 1.0
    for _ in range(_EVIDENCE_STEPS):
        scales = layout.spread(linear, fourier).to(cross).sqrt()[:, None]
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(identity + scales * gram.matrix * scales.mT))
        weights = covariance @ (scales * cross)
        noise = ((squares - (weights * scales * cross).sum(0)) / gram.num_rows).clamp_min(least_noise)
        sizes_of_weights = (weights.square() / noise).mean(-1).split(sizes)
        determined = (1 - covariance.diagonal()).split(sizes)
        linear *= (sizes_of_weights[0].sum() / determined[0].sum()).item()
        fourier *= (sizes_of_weights[1].sum() / determined[1].sum()).item()
        floor = _FOURIER_FLOOR * layout.signal / noise.log().mean().exp().item()
        fourier = max(fourier, floor)
        linear, fourier = (min(max(ratio, _MIN_NOISE), 1 / _MIN_NOISE) for ratio in (linear, fourier))
    return BlockScales(
        layout.spread(linear, fourier).to(cross).sqrt(), min(1.0, floor / fourier), noise.log().mean().exp()
    )


def _choose(
    spectrum: Spectrum,
    held_out: tuple[Tensor, Tensor] | None,
    least_ratio: float,
    least_noise: Tensor,
    has_learned: bool,
) -> _Choice:
    """Take the held-out rows as their rotated features and their targets."""
    num_outputs = len(spectrum.gram.squares) // 2

    def evaluate(raw: Tensor) -> tuple[Tensor, _Choice]:
        log_ratio, step = raw
        penalty = (least_ratio + log_ratio.exp()).reciprocal().repeat(2)
        noise = spectrum.noise(penalty).maximum(least_noise.repeat(2))
        loss = -2 * spectrum.log_evidence(penalty, noise)[:num_outputs]
        choice = _Choice(penalty[:num_outputs], has_learned * _TRUST_STDDEV * step, noise[:num_outputs])
        if held_out is not None:
            rotated, targets = held_out
            mean, variance = spectrum.leave_one_out(rotated, targets, penalty)
            spread = 1 + variance[:, :num_outputs]  # The predictive variance, over the noise.
            squares = choice.combine(targets - mean).square() / spread
            # The evidence's noise counts as one more row.
            noise = ((squares.sum(0) + choice.noise) / (len(squares) + 1)).clamp_min(_MIN_NOISE)
            loss, choice = loss + (noise * spread).log().sum(0), choice._replace(noise=noise)
        return (loss + step.square()).sum(), choice

    return evaluate(minimize(lambda raw: evaluate(raw)[0], spectrum.basis.new_zeros(2, num_outputs), bound=5.0))[1]
