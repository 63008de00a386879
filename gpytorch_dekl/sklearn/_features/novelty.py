"""The estimators' novelty score: a row's distance to the nearest cluster of training rows.

The distance is Euclidean in the scaled inputs, with a fixed further step for an unseen level, a first missing value or
a changed constant.
"""

import torch
from torch import nn

from ..._utils.random import permutation
from ...inference import MAX_CALIBRATED_ROWS
from ...learners import Concatenated, NoveltyScorer
from .._columns.table import Table
from .encoding import Encoding
from .extrapolation import extrapolation_features

# What an unseen level or a changed constant adds to a row's distance, in deviations of a column.
_UNSEEN_DISTANCE = 4.0


def fit_novelty(table: Table, encoding: Encoding, generator: torch.Generator) -> nn.Module:
    """Return a module from a table to its rows' novelty scores."""
    x = encoding.calendar(table.x)
    distance = torch.full_like(x[0], _UNSEEN_DISTANCE)
    unseen = extrapolation_features(x, encoding, torch.zeros_like(distance), distance, _UNSEEN_DISTANCE)
    rows = permutation(len(x), x.device, generator)[:MAX_CALIBRATED_ROWS]  # The scorer would copy them all.
    numbers = encoding.numbers(encoding.inputs[rows])
    features = nn.functional.pad(numbers, (0, unseen.out_features))  # No training row has an unseen value.
    scorer = NoveltyScorer(features.size(-1)).fit(features, generator=generator)
    both = Concatenated([nn.Sequential(encoding.encoder, encoding.numbers), unseen])
    return nn.Sequential(encoding.calendar, both, scorer)
