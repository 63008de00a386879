"""Levels that first come after the fit, as random effects.

Each adds a term b·1[x = level] to the latent function, with b ~ N(0, s²). The deviation s is the column's effect, or
that of a column of which nothing is known if that is larger. An update then conditions b on the level's rows.
"""

import copy
from typing import TypeVar, cast

import torch
from torch import nn
from torch.nn.functional import pad

from .._files import StoredNetwork
from .._weights import BlocksPlusLowRank
from ..learners import Concatenated, Scale
from ..models import DEKL, weights_by_output
from ._features.categories import Indicators
from ._features.extrapolation import UNKNOWN_EFFECT, ExtrapolationFeatures
from ._saving.networks import TableNetwork
from ._targets.observation import ObservationModel

Layer = TypeVar("Layer", bound=nn.Module)


def layer_of(network: nn.Module, kind: type[Layer]) -> Layer:
    """Return the first layer of a kind."""
    return next(layer for layer in network.modules() if isinstance(layer, kind))


@torch.no_grad()
def with_levels(
    model: DEKL, observation: ObservationModel, columns: list[int], codes: list[int]
) -> tuple[DEKL, ObservationModel]:
    """Return copies that know these further codes, of these columns. Each column's codes follow on from its last."""
    stored = cast(StoredNetwork, model.feature_network)
    network = copy.deepcopy(stored.network)
    extrapolation, scale = layer_of(network, ExtrapolationFeatures), layer_of(network, Scale)
    for column, code in zip(columns, codes, strict=True):
        extrapolation.extend(column, code)
    indicators = nn.Sequential(Indicators(columns, codes), Scale(scale.factor.clone()))

    # The extrapolation features come before any earlier indicators, and hold each target's part of the scale.
    first_extrapolation = int(observation.departures[0].nonzero()[0])
    unit, effect = observation.departures[:, [first_extrapolation]], extrapolation.limit[columns]
    variances = unit * effect.square()
    # A level may differ even if the earlier ones did not. Under a narrow prior, their weights would have to explain it.
    stddev = unit.sqrt() * effect.clamp_min(UNKNOWN_EFFECT)
    weights = BlocksPlusLowRank.of(weights_by_output(model)).followed_by(torch.zeros_like(stddev), stddev)
    offset = model.mean_module.constant.detach().view(-1)
    model = TableNetwork.model_of(Concatenated([network, indicators]), stored.in_features, weights, offset)

    observation, more = copy.deepcopy(observation), (0, len(codes))
    observation.num_features += len(codes)
    observation.departures = torch.cat([observation.departures, variances], dim=-1)
    observation.noise.weight = pad(observation.noise.weight, more)
    if observation.masses is not None:
        observation.masses.weight = pad(observation.masses.weight, more)
    return model, observation
