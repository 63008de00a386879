"""The estimators' scorer of rows that are unlike the training rows."""

import torch
from torch import nn

from ..._utils.random import permutation
from ...inference import MAX_CALIBRATED_ROWS
from ...learners import Concatenated, NoveltyScorer
from .._columns.table import Table
from .encoding import Encoding
from .extrapolation import departures_of

# What an unseen level or a changed constant adds to a row's distance, in deviations of a column.
_SURPRISE = 4.0


def fit_novelty(table: Table, encoding: Encoding, generator: torch.Generator) -> nn.Module:
    """Return a module from a table to its rows' novelty scores."""
    x = encoding.calendar(table.x)
    surprise = torch.full_like(x[0], _SURPRISE)
    surprises = departures_of(x, encoding, torch.zeros_like(surprise), surprise, _SURPRISE)
    rows = permutation(len(x), x.device, generator)[:MAX_CALIBRATED_ROWS]  # The scorer would copy them all.
    numbers = encoding.numbers(encoding.inputs[rows])
    features = nn.functional.pad(numbers, (0, surprises.out_features))  # No training row has a surprise.
    scorer = NoveltyScorer(features.size(-1)).fit(features, generator=generator)
    both = Concatenated([nn.Sequential(encoding.encoder, encoding.numbers), surprises])
    return nn.Sequential(encoding.calendar, both, scorer)
