"""Regression: heteroscedastic members and a Fourier block on a suitable scale of the target, merged into one model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._files import FittedFunction, stored_model
from .._tables import Calendar, Departures, NoiseCurve, Observation, Outcome, PowerNoise, Scale
from .._utils.random import fill_normal
from .._weights import FullRank, LowRankPlusDiagonal, mix
from ..learners import Concatenated
from ..likelihoods import HeteroscedasticGaussianLikelihood
from ..models import DEKL, from_weights, weights_by_output
from ._calibration import Calibration, HeldOut, calibrate
from ._encoding import Encoding, Table, encode
from ._folds import Folds, resample
from ._fourier_block import Block, fit_blocks
from ._members import (
    MAX_CALIBRATED_ROWS,
    MAX_FEATURES_PER_LEARNER,
    NUM_LEARNERS,
    NUM_MEMBERS,
    Settings,
    held_out_means,
    latent_means,
    member_network,
    train_members,
)
from ._outliers import wild_rows
from ._pilot import Pilot
from ._residuals import fit_residual
from ._scales import moments, normal_scores
from ._strangeness import fit_departures, fit_novelty
from ._warps import LatentTarget, latent_target

# The members' two outputs.
_MEAN, _LOG_NOISE = 0, 1
_BETA = 0.5
# The Fourier block follows the members' noise only in part, because that is not calibrated yet.
_NOISE_EXPONENT = 0.5
# A fit is too short for Σ to shrink far, so it starts narrow.
_INITIAL_STDDEV = 0.02
# With more targets than this, the members' Σ is diagonal and the Fourier block is the small one, to save memory.
_FEW_TARGETS = 8
# A prediction costs the square of the Fourier features. The large block must gain this many nats on held-out rows.
_BLOCK_SIZES, _MIN_GAIN = (256, 512), 0.01
# See Observation.
_MISFIT = 0.15
# About the error that rounding alone would make.
_MIN_ERROR_OF_COUNTS = 0.25


class RegressionFit(NamedTuple):
    """The fitted function, and which of the targets ``(N, T)`` were left out as wild."""

    function: FittedFunction
    is_wild: Tensor


def fit_regressor(table: Table, y: Tensor, settings: Settings) -> RegressionFit:
    """Fit float64 targets ``(N, T)`` in any units. Each has two or more values that are not NaN."""
    generator = settings.generator
    folds = Folds.draw(table.weight, NUM_MEMBERS, generator, groups=table.groups)
    encoding = encode(table, torch.stack([normal_scores(target) for target in y.mT], dim=-1), folds, generator)
    targets, is_wild = _latent_targets(y, encoding, generator)
    latent = torch.stack([target.values for target in targets], dim=-1)
    # A row of little weight must not set the scale, and nor must one row of huge weight.
    center, scale = moments(latent, table.weight.clamp_max(table.weight.median()))
    latent = (latent - center) / scale

    members = fit_members(encoding, latent, folds, settings)
    folds, rows = folds.sample(MAX_CALIBRATED_ROWS, generator)
    sample = encoding._replace(inputs=encoding.inputs[rows])
    fourier, calibrations = _calibrated_block(members, sample, latent[rows], table.weight[rows], folds, generator)
    for place, calibration in enumerate(calibrations):
        predicted = center[place] + scale[place] * calibration.mean, scale[place] * calibration.variance.sqrt()
        _fit_shape(targets[place], *predicted, y[rows, place][folds.held_out], calibration.weight, generator)

    def average_mean(inputs: Tensor) -> Tensor:
        return latent_means(members, inputs.float())[..., _MEAN, :].mean(-2)

    departures = fit_departures(table.x, encoding, average_mean, generator)
    shares = torch.stack([calibration.share for calibration in calibrations])
    model = assemble(encoding, members, fourier, shares, center, scale, departures)
    observation = _observation(targets, calibrations, members, model.num_features, departures.out_features, scale)
    return RegressionFit(FittedFunction(model, observation, fit_novelty(table.x, encoding, generator)), is_wild)


def fit_members(encoding: Encoding, y: Tensor, folds: Folds, settings: Settings) -> DEKL:
    """Train the members on standardised targets, in float32, to their lowest held-out squared error."""
    members = _build_members(encoding, y.size(-1), settings).to(y.device)
    likelihood = HeteroscedasticGaussianLikelihood(beta=_BETA, allow_missing=bool(y.isnan().any()))
    train_members(members, likelihood, encoding.inputs, y.float().mT, folds, squared_error, settings)
    return members


def squared_error(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
    """Estimate the error of the members' average, from their held-out outputs ``(T, M, 2)`` and targets ``(M, T)``."""
    return folds.merged_loss(lambda mean, y: (mean - y).square(), outputs[..., _MEAN].mT, y)


@torch.no_grad()
def assemble(
    encoding: Encoding,
    members: DEKL,
    other: Block,
    share: Tensor,
    center: Tensor,
    scale: Tensor,
    departures: Departures | None = None,
) -> DEKL:
    """Mix the members with another block, which has ``share`` ``(T,)``, in float64 and in the latent targets' units."""
    both = weights_by_output(members.double())  # (T, K, 2, F)
    each_member = both.unbind(2)[_MEAN].unbind(1)
    member_shares = ((1 - share) / NUM_MEMBERS).expand(NUM_MEMBERS, -1)
    mixture = mix([*each_member, other.weights], torch.cat([member_shares, share[None]])).full_rank()
    blocks: list[nn.Module] = [nn.Sequential(encoding.encoder, Concatenated([members.feature_network, other.network]))]
    if departures is not None:  # No training row says anything of their weights, which keep their prior.
        blocks.append(departures)
        mixture = mixture.extended(departures.out_features)
    return in_units(encoding.calendar, Concatenated(blocks), mixture, center, scale)


def in_units(calendar: Calendar, features: nn.Module, weights: FullRank, center: Tensor, scale: Tensor) -> DEKL:
    """Turn the features and the weights ``(T, F)`` of standardised targets into a model of the targets themselves."""
    # The targets share the features, which carry the largest scale. Each one's weights carry the rest.
    rest = scale / scale.max()
    weights = FullRank(rest[:, None] * weights.mean, rest[:, None, None] * weights.scale_tril)
    return stored_model(nn.Sequential(calendar, features, Scale(scale.max())), calendar.in_features, weights, center)


def _latent_targets(y: Tensor, encoding: Encoding, generator: torch.Generator) -> tuple[list[LatentTarget], Tensor]:
    """Return each target on its own scale, with NaN for the wild values, and which those are."""
    numbers, targets, wild = encoding.numbers(encoding.inputs), [], []
    for values in y.mT:
        pilot = Pilot(numbers, (~values.isnan()).nonzero()[:, 0], generator)
        wild.append(is_wild := wild_rows(values, pilot))
        if is_wild.any():
            values = values.masked_fill(is_wild, torch.nan)
            pilot = Pilot(numbers, (~values.isnan()).nonzero()[:, 0], generator)
        targets.append(latent_target(values, pilot, generator))
    return targets, torch.stack(wild, dim=-1)


def _build_members(encoding: Encoding, num_targets: int, settings: Settings) -> DEKL:
    """Return a batch ``(T, K)`` of models with two outputs. A member's targets share its learners."""
    width = min(2 * num_targets, MAX_FEATURES_PER_LEARNER)
    network = member_network(encoding, width, settings)
    # Each output starts as the average of one feature of every learner, or of a random blend if there are too few.
    blend = torch.eye(2 * num_targets, width, dtype=torch.float32)
    if width < 2 * num_targets:
        blend = fill_normal(blend, settings.generator) / width**0.5
    average = blend.repeat(1, NUM_LEARNERS) / NUM_LEARNERS
    mean = average.view(num_targets, 1, 2, -1).expand(-1, NUM_MEMBERS, -1, -1)
    weights = LowRankPlusDiagonal.diagonal(mean, torch.full_like(mean, _INITIAL_STDDEV))
    return from_weights(network, weights if num_targets > _FEW_TARGETS else weights.full_rank(), num_outputs=2)


def _calibrated_block(
    members: DEKL, encoding: Encoding, y: Tensor, weight: Tensor, folds: Folds, generator: torch.Generator
) -> tuple[Block, list[Calibration]]:
    """Fit the Fourier block, and calibrate each target's mixture of it and the members."""
    mean, log_noise = held_out_means(members, encoding.inputs, folds).movedim(0, -1).unbind(1)  # (M, T) each
    precision = (-_NOISE_EXPONENT * folds.by_row(log_noise.mean(-1))).softmax(0)
    is_known = ~y.isnan()
    if not is_known.all():
        error = (y[folds.held_out] - mean).square().nanmean(0).sqrt()
        y = torch.where(is_known, y, folds.by_row(mean) + error * fill_normal(torch.empty_like(y), generator))
    weights = folds.weight[:, None] * is_known[folds.held_out]
    columns = y[folds.held_out], weights / weights.sum(0), mean, log_noise

    sizes = _BLOCK_SIZES[:1] if y.size(-1) > _FEW_TARGETS else _BLOCK_SIZES
    candidates: list[tuple[float, Block, list[Calibration]]] = []
    numbers = encoding.numbers(encoding.inputs)
    for block, *fourier in fit_blocks(sizes, numbers, y, is_known, weight * precision, folds, generator):
        by_target = zip(*(column.mT for column in (*columns, *fourier)), strict=True)
        calibrations = [calibrate(HeldOut(*each), folds) for each in by_target]
        loss = sum(each.loss for each in calibrations) / len(calibrations) + _MIN_GAIN * len(candidates)
        candidates.append((loss, block, calibrations))
    _, block, calibrations = min(candidates, key=lambda candidate: candidate[0])
    return block._replace(network=nn.Sequential(encoding.numbers, block.network)), calibrations


def _fit_shape(
    target: LatentTarget, mean: Tensor, stddev: Tensor, y: Tensor, weight: Tensor, generator: torch.Generator
) -> None:
    """Settle an outcome's rounding and residual, from held-out latent moments."""
    outcome, known = target.outcome, weight.nonzero()[:, 0]
    rows = resample(known, weight, len(known))
    mean, stddev, y = mean[rows], stddev[rows], y[rows]
    # Whole numbers that are predicted almost exactly come from a grid of inputs, and need not be whole between them.
    error = (outcome.warp(mean[None])[0].clamp(outcome.lower, outcome.upper) - y).square().mean().sqrt()
    if not target.has_mass:  # The values behind a mass were drawn for this rounding.
        outcome.rounding *= error > min(_MIN_ERROR_OF_COUNTS, 0.5 * y.std().item())
    fit_residual(outcome, mean, stddev, y, generator)


def _observation(
    targets: list[LatentTarget],
    calibrations: list[Calibration],
    members: DEKL,
    num_features: int,
    num_departures: int,
    scale: Tensor,
) -> Observation:
    """Return what goes with the model of :func:`assemble`, whose features begin with the members'."""
    outcome, is_latent = Outcome.stack([target.outcome for target in targets]), any(each.is_latent for each in targets)
    is_free = bool((outcome.lower.isinf() & outcome.upper.isinf() & (outcome.rounding == 0)).all())
    is_linear = is_free and not is_latent
    observation = Observation(len(targets), num_features, is_linear=is_linear, is_latent=is_latent, misfit=_MISFIT)
    observation.to(scale.device)
    observation.outcome = outcome
    observation.departures[:, -num_departures:] = (scale / scale.max()).square()[:, None]

    log_noise = weights_by_output(members).mean[:, :, _LOG_NOISE].flatten(1) / NUM_MEMBERS / scale.max()
    curve = NoiseCurve(*map(torch.stack, zip(*(each.noise for each in calibrations), strict=True)))
    observation.noise = PowerNoise.of(
        pad(log_noise, (0, num_features - log_noise.size(-1))), curve.times(scale.square())
    )
    return observation
