"""The regressor's fit: a cross-fit of each target's bulk on a latent scale, and then the shape of its distribution.

    f(x) = cross-fit(x) + trend(x) + extrapolation(x)
    y = a point mass, with a probability that depends on x, or else outcome(f(x) + noise)

The trend and the extrapolation term are zero inside the data. The warp is chosen before the cross-fit, by a pilot
regression, and the residuals' shape after it, from the held-out rows. See :class:`Outcome`.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._data.folds import NUM_FOLDS, Folds, resample
from .._files import StoredNetwork
from .._utils.memory import CHUNK_SIZE
from .._utils.scales import normal_scores
from .._weights import KNOWN
from ..inference import RealFit, Scores, Tally, fit_real
from ..learners import Affine, Concatenated
from ..likelihoods import PowerNoise
from ..models import DEKL, weights_by_output
from ._columns.table import Table
from ._features.encoding import Encoding, encode
from ._features.extrapolation import ExtrapolationFeatures, fit_extrapolation
from ._features.members import Settings, cross_fit_problem
from ._features.novelty import fit_novelty
from ._features.scaling import Excess
from ._saving.estimators import FittedFunction
from ._saving.networks import TableNetwork
from ._summary import FitReport
from ._targets.cut_points import fit_cut_points
from ._targets.linearised import Linearised
from ._targets.masses import far_targets, fit_masses, joined_masses
from ._targets.observation import ObservationModel
from ._targets.outcomes import Outcome
from ._targets.pilot import PilotRidge
from ._targets.residuals import correlation_root, fit_residual
from ._targets.warps import LatentTarget, latent_target

# See ObservationModel.
_LACK_OF_FIT = 0.15
# About the error that rounding alone would make.
_MIN_ERROR_OF_COUNTS = 0.25
# In deviations of the target. An error of this much covers all the values that it has had.
_MIN_ERROR_LIMIT = 2.0


def fit_regressor(table: Table, y: Tensor, settings: Settings) -> tuple[FittedFunction, FitReport]:
    """Fit float64 targets ``(N, T)`` in any units. Each has two or more values that are not NaN."""
    generator = settings.generator
    folds = Folds.draw(table.weight, NUM_FOLDS, generator, groups=table.groups, blocks=table.blocks)
    encoding = encode(table, torch.stack([normal_scores(target) for target in y.mT], dim=-1), folds, generator)
    targets, is_far = _latent_targets(y, table, encoding, generator)
    latent = torch.stack([target.values for target in targets], dim=-1)
    found = fit_real(cross_fit_problem(encoding, 2 * y.size(-1), folds, settings), latent)
    bulk = y.masked_fill(is_far, torch.nan)[found.folds.origin[found.folds.held_out]]
    scores = _fit_residuals(targets, found, bulk, generator)

    features = nn.Sequential(encoding.encoder, found.network).double()
    extrapolation = fit_extrapolation(table, encoding, lambda x: features(x) @ found.weights.mean.mT, generator)
    _limit_by_bounds(extrapolation.module, targets, found)
    masses = [fit_masses(table, encoding, *each, folds, settings) for each in zip(y.mT, is_far.mT, strict=True)]

    # The cross-fit's features are followed by a trend for each target, the masses' probabilities, and the
    # extrapolation features.
    trend = _trend(encoding, extrapolation.trend * found.member_share)
    features[1] = Concatenated([found.network, trend, *(network for each in masses for network in each.networks)])
    known = torch.eye(y.size(-1), y.size(-1) + sum(each.weight.size(-1) for each in masses)).to(y)
    num_extrapolation = extrapolation.module.out_features
    weights = found.weights.followed_by(known, torch.full_like(known, KNOWN)).extended(num_extrapolation)
    network = Concatenated([features.double(), extrapolation.module])
    model = TableNetwork.model_in_target_units(encoding.calendar, network, weights, found.center, found.scale)

    observation = _observation(targets, found, model.num_features, num_extrapolation)
    first_mass = found.weights.mean.size(-1) + y.size(-1)
    observation.masses = joined_masses(masses, first_mass, model.num_features, found.scale.max())
    observation.correlation_root = correlation_root(scores, found.folds) if y.size(-1) > 1 else None
    report = FitReport.of(extrapolation.importances, _held_out_scores(targets, found, bulk))
    if is_far.any():
        report.scores["far values, which the other scores leave out"] = is_far.sum(0).tolist()
    return FittedFunction(model, observation, fit_novelty(table, encoding, generator)), report


def _latent_targets(
    y: Tensor, table: Table, encoding: Encoding, generator: torch.Generator
) -> tuple[list[LatentTarget], Tensor]:
    """Return each target's bulk on its own scale, with NaN for the far values, and which those are."""
    columns, num_variables = encoding.columns(encoding.inputs), len(set(encoding.origins))
    targets, far = [], []
    for values in y.mT:
        pilot = PilotRidge(columns, num_variables, table.is_measurement & ~values.isnan(), generator)
        far.append(is_far := far_targets(values, pilot))
        if is_far.any():
            values = values.masked_fill(is_far, torch.nan)
            pilot = PilotRidge(columns, num_variables, table.is_measurement & ~values.isnan(), generator)
        targets.append(latent_target(values, table, pilot, generator))
    return targets, torch.stack(far, dim=-1)


def _fit_residuals(targets: list[LatentTarget], found: RealFit, y: Tensor, generator: torch.Generator) -> Tensor:
    """Settle each outcome's rounding, residual and cut points. Return the held-out rows' normal scores ``(M, T)``."""
    scores = []
    for target, values, mean, stddev in zip(targets, y.mT, found.mean.mT, found.stddev.mT, strict=True):
        outcome, known = target.outcome, (~values.isnan()).nonzero()[:, 0]
        rows = resample(known, found.folds.weight, len(known))
        # Whole numbers that are predicted almost exactly come from a grid, and need not be whole between its points.
        median = outcome.warp(mean[None, rows])[0].clamp(outcome.lower, outcome.upper)
        error = (median - values[rows]).square().mean().sqrt()
        if not target.has_mass:  # The values behind a mass were drawn for this rounding.
            outcome.rounding *= error > min(_MIN_ERROR_OF_COUNTS, 0.5 * values[rows].std().item())
        fit_residual(outcome, mean[rows], stddev[rows], values[rows], generator)
        if target.has_mass:
            fit_cut_points(outcome, mean[rows], stddev[rows], values[rows])
        residuals = outcome.residuals(mean[None], stddev[None], values[None].nan_to_num(), generator)[0]
        scores.append(normal_scores(residuals.masked_fill(values.isnan(), torch.nan)))
    return torch.stack(scores, dim=-1)


def _held_out_scores(targets: list[LatentTarget], found: RealFit, y: Tensor) -> list[Scores]:
    """Return each target's scores, from the held-out rows' targets ``(M, T)``."""
    scores = []
    for target, values, mean, stddev in zip(targets, y.mT, found.mean.mT, found.stddev.mT, strict=True):
        known, outcome, tally = (~values.isnan()).nonzero()[:, 0], target.outcome, Tally()
        rows = resample(known, found.folds.weight, min(len(known), CHUNK_SIZE))
        values, latent = values[None, rows], (mean[None, rows], stddev[None, rows])
        errors, ranks = values - outcome.moments(*latent)[0], map(torch.special.ndtr, outcome.interval(*latent, values))
        tally.add_numbers(outcome.log_prob(*latent, values)[0], errors[0], *ranks)
        scores.append(tally.scores())
    return scores


def _limit_by_bounds(extrapolation: ExtrapolationFeatures, targets: list[LatentTarget], found: RealFit) -> None:
    """Beside a bound, a mean can only have so wide a distribution round it before most of that lies on the bound."""
    bounds = torch.cat([torch.stack([target.outcome.lower, target.outcome.upper], dim=-1) for target in targets])
    is_latent = bounds.new_tensor([target.is_latent for target in targets], dtype=torch.bool)
    room = ((bounds - found.center[:, None]).abs().amin(-1) / found.scale).masked_fill(is_latent, 0)
    limit = room.max().clamp_min(_MIN_ERROR_LIMIT)
    extrapolation.limit = extrapolation.limit.where(extrapolation.limit.isfinite(), limit)


def _trend(encoding: Encoding, slopes: Tensor) -> nn.Module:
    """Return a feature for each target: its ``slopes`` ``(D, T)`` times how far the scaled numbers leave their range.

    There the members stand still, and the part of a column's effect that is a line goes on.
    """
    slopes = pad(slopes, (0, 0, 0, encoding.inputs.size(-1) - len(slopes)))
    return nn.Sequential(Excess.of(encoding.ranges), Affine.of(slopes))


def _observation(
    targets: list[LatentTarget], found: RealFit, num_features: int, num_extrapolation: int
) -> ObservationModel:
    """Return the observation model for features that begin with the cross-fit's, and end with the extrapolation's."""
    outcome, is_latent = Outcome.stack([target.outcome for target in targets]), any(each.is_latent for each in targets)
    is_free = bool((outcome.lower.isinf() & outcome.upper.isinf() & (outcome.rounding == 0)).all())
    observation = ObservationModel(
        len(targets),
        num_features,
        is_linear=is_free and not is_latent,
        is_latent=is_latent,
        lack_of_fit=_LACK_OF_FIT,
    ).to(found.scale.device)
    observation.outcome = outcome
    observation.departures[:, -num_extrapolation:] = (found.scale / found.scale.max()).square()[:, None]
    log_noise = pad(found.log_noise / found.scale.max(), (0, num_features - found.log_noise.size(-1)))
    observation.noise = PowerNoise.of(log_noise, found.noise.times(found.scale.square()))
    return observation


def model_of_the_mean(model: DEKL, observation: ObservationModel) -> DEKL:
    """Return a regressor's model in the targets' own units: the latent one itself, or else its linearisation."""
    if observation.keeps_mean:
        return model
    network, weights = cast(StoredNetwork, model.feature_network), weights_by_output(model).full_rank()
    linearised = Linearised(observation)
    linearised.mean, linearised.scale_tril = weights.mean, weights.scale_tril
    linearised.offset = model.mean_module.constant.detach().view(-1, 1)
    linearised.typical_slope = observation.outcome.warp.values.diff().quantile(
        0.5, -1, keepdim=True, interpolation="lower"
    )
    linearised.typical_slope /= observation.outcome.warp.step
    chain = nn.Sequential(network.network, linearised)
    offset = weights.mean.new_zeros(len(weights.mean))
    return TableNetwork.model_of(chain, network.in_features, linearised.weights(), offset)
