"""The classifier's fit: a cross-fit of the logits, which falls back on the base rates at unfamiliar rows.

    logits(x) = cross-fit(x) + extrapolation(x)

The extrapolation term has a mean of zero, and a variance that grows outside the data. The link draws uncertain logits
towards the log base rates.
"""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import one_hot

from .._data.folds import NUM_FOLDS, Folds, resample
from ..inference import HeldOut, Scores, calibrate
from ..learners import Concatenated
from ..likelihoods import CategoricalLikelihood, LikelihoodParameters, response_of
from ._columns.table import Table
from ._features.encoding import encode
from ._features.extrapolation import fit_extrapolation
from ._features.members import Settings, fit_labels
from ._features.novelty import fit_novelty
from ._saving.estimators import FittedFunction
from ._saving.networks import TableNetwork
from ._summary import FitReport
from ._targets.links import BaseRateSoftmax, Softmax


def fit_classifier(
    table: Table, labels: Tensor, class_weight: Tensor, settings: Settings
) -> tuple[FittedFunction, FitReport]:
    """Fit labels ``(N,)`` from 0. The odds of each class are multiplied by its weight, ``(C,)``, after training."""
    generator, num_classes = settings.generator, len(class_weight)
    folds = Folds.draw(table.weight, NUM_FOLDS, generator, groups=table.groups, blocks=table.blocks, strata=labels)
    encoding = encode(table, _as_numbers(labels, num_classes), folds, generator)
    found, log_base = fit_labels(table, encoding, labels, num_classes, folds, settings)

    # Logits need no more than float32, which halves a file.
    features = nn.Sequential(encoding.encoder, found.network.float()).double()
    found = found._replace(weights=found.weights.map(lambda part: part.float().double()))
    extrapolation = fit_extrapolation(table, encoding, lambda x: features(x) @ found.weights.mean.mT, generator)
    network = nn.Sequential(encoding.calendar, Concatenated([features, extrapolation.module]))
    weights = found.weights.extended(extrapolation.module.out_features)
    link = BaseRateSoftmax(num_classes).to(labels.device)
    link.log_weight, link.log_base = class_weight.log(), log_base
    model = TableNetwork.model_of(network, encoding.calendar.in_features, weights, found.offset)
    report = FitReport.of(extrapolation.importances, [_held_out_scores(link, cast(HeldOut, found.held_out))])
    return FittedFunction(model, link, fit_novelty(table, encoding, generator)), report


def recalibrated_link(link: Softmax, logits: Tensor, labels: Tensor) -> Softmax:
    """Return a copy whose sharpness and bias suit the moderated logits ``(N, C)`` of unseen rows."""
    logits = link.sharpness * logits + link.bias
    y, zeros = labels[:, None].to(logits), torch.zeros_like(logits)
    parameters = LikelihoodParameters(response_of(CategoricalLikelihood(link.num_classes)), torch.ones_like(logits[0]))
    found = calibrate(HeldOut(logits[None], zeros, zeros, y, torch.ones_like(y)), parameters, logits.new_empty(0))
    calibrated, sharpness = copy.deepcopy(link), found.sharpness.squeeze()
    calibrated.sharpness = sharpness * link.sharpness
    calibrated.bias = sharpness * link.bias + found.bias
    return calibrated


def _held_out_scores(link: Softmax, held_out: HeldOut) -> Scores:
    """Return the scores before the classes' weights."""
    weight = held_out.weight[:, 0]
    rows = resample(torch.arange(len(weight), device=weight.device), weight, len(weight))
    return Scores.of(Categorical(logits=link.moderate(held_out.means[0], held_out.variance)[rows]), held_out.y[rows, 0])


def _as_numbers(labels: Tensor, num_classes: int) -> Tensor:
    """Return standardised indicators of the classes. Of two classes, one says it all."""
    indicators = one_hot(labels, num_classes).double()[:, int(num_classes == 2) :]
    return (indicators - indicators.mean(0)) / indicators.var(0).mean().sqrt().clamp_min(1 / len(labels))
