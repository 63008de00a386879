"""Point masses for targets that lie far from the bulk, such as timeouts, so that the bulk keeps its quantiles.

    p(y | x) = Σ π(x)·δ(y - v) + (1 - Σ π(x))·bulk(y | x),    over the masses' values v

A classifier gives the probabilities π(x). A mass of only a few rows has its overall rate at every x.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad
from torch.nn.utils.rnn import pad_sequence

from ..._data.folds import Folds
from ..._utils.memory import by_rows
from ..._utils.privacy import MIN_CELL, cell_means, roughly
from ...learners import Affine
from .._columns.table import Table
from .._features.encoding import Encoding
from .._features.members import Settings, fit_labels
from .pilot import PilotRidge

# Far values that differ widely are at most a handful and this part of the rows. More are a range of their own, which a
# warp can follow.
_MAX_SHARE = 0.02
# The empty stretch before them is at least this many times the reach of the other rows. Few rows show their reach
# poorly, so below this many the gap must grow with the square of the shortfall.
_MIN_GAP, _ENOUGH_ROWS = 5.0, 20
# If the inputs predict which rows are far this much better than chance, those are a group, such as one good catalyst's.
# Duplicates of one among ten catalysts reach 0.2 to 0.7, and two rows at random hardly pass 0.
_EXPLAINED = 0.2


class PointMasses(nn.Module):
    """The point masses of T targets, A for each, whose probabilities are linear in a model's F features.

    Attributes:
        values: Where they lie, ``(A, T)``. A target with fewer masses has a probability of zero for the rest.
        weight: With ``offset``, gives the probabilities: ``(A, T, F)`` and ``(A, T)``.
    """

    values: Tensor
    weight: Tensor
    offset: Tensor

    def __init__(self, num_masses: int, num_targets: int, num_features: int) -> None:
        super().__init__()
        for name, shape in {"values": (), "weight": (num_features,), "offset": ()}.items():
            self.register_buffer(name, torch.zeros(num_masses, num_targets, *shape, dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        """Map ``(N, F)`` to the probabilities ``(A, T, N)``, which sum to at most 1."""
        mass_probabilities = (self.weight @ features.mT + self.offset.unsqueeze(-1)).clamp_min(0)
        return mass_probabilities / mass_probabilities.sum(0).clamp_min(1)


def far_targets(y: Tensor, pilot: PilotRidge | None = None) -> Tensor:
    """Return which of the targets ``(N,)`` lie far beyond the others."""
    is_far, known = torch.zeros_like(y, dtype=torch.bool), y[~y.isnan()]
    if not len(known):
        return is_far
    for sign in (1, -1):
        is_beyond = sign * y > _end_of_bulk((sign * known).sort().values)
        # Many rows at one value are a mass even if the inputs single them out: its classifier will do so too.
        counts = y[is_beyond].unique(return_counts=True)[1]
        if pilot is not None and is_beyond.any() and counts.max() < max(2 * MIN_CELL, counts.sum().item() / 2):
            sampled = is_beyond[pilot.rows]
            chance, found = sampled.double().mean(), pilot.leave_one_out(sampled.to(y.dtype))[sampled].mean()
            is_beyond &= ~(found - chance > _EXPLAINED * (1 - chance))
        is_far |= is_beyond
    return is_far


def _mass_values(far: Tensor, center: Tensor) -> Tensor:
    """Return the values that stand for far targets ``(n,)``: any that many rows share, and means of the others."""
    values, counts = far.unique(return_counts=True)
    masses, others = [values[counts >= MIN_CELL]], values.repeat_interleave(counts * (counts < MIN_CELL))
    for side in (others[others < center], others[others > center]):
        if len(side) >= MIN_CELL:
            masses.append(cell_means(side, max_cells=4))
        elif len(side):
            masses.append(center + roughly(side.mean(0, keepdim=True) - center))
    return torch.cat(masses)


class TargetMasses(NamedTuple):
    """One target's A masses. Their probabilities are ``weight`` ``(A, C)`` times a network's outputs, plus ``offset``.

    ``networks`` holds that network, or nothing if no mass has enough rows for one.
    """

    values: Tensor
    weight: Tensor
    offset: Tensor
    networks: list[nn.Module]


def fit_masses(
    table: Table, encoding: Encoding, y: Tensor, is_far: Tensor, folds: Folds, settings: Settings
) -> TargetMasses:
    """Take one target ``(N,)``. A classifier tells its masses from its bulk, but for those of a few rows."""
    far_rows = table.one_of_each_group(is_far)  # No mass may be one subject's value.
    values = _mass_values(y[far_rows], y[~is_far].nanmean())
    is_at = _nearest_mass(y, values) * is_far[:, None]  # (N, A)
    weight = table.weight * ~y.isnan()
    rate = weight @ is_at / weight.sum()
    is_learned = is_at[far_rows].sum(0) >= MIN_CELL
    if not is_learned.any():
        return TargetMasses(values, values.new_empty(len(values), 0), rate, [])

    labels = pad(is_at[:, is_learned], (1, 0), value=0.5).argmax(-1)
    found, _ = fit_labels(table, encoding, labels, 1 + int(is_learned.sum()), folds, settings)
    network = nn.Sequential(found.network, Affine.of(found.weights.mean.mT, found.offset), nn.Softmax(-1))
    own = pad(torch.eye(len(values)).to(values)[:, is_learned], (1, 0))
    # A mass weighs so much in the mean that its probabilities must average to its rate. A missing target was labelled
    # as bulk.
    with torch.no_grad():
        mass_probabilities = table.weight @ by_rows(network.double(), encoding.inputs) / table.weight.sum()
    own = own * pad(rate[is_learned], (1, 0)) / mass_probabilities
    return TargetMasses(values, own, rate * ~is_learned, [network])


def joined_masses(by_target: list[TargetMasses], start: int, num_features: int, scale: Tensor) -> PointMasses | None:
    """Return the masses of all targets. From ``start`` on, a model's features are their networks' times ``scale``."""
    padded = []
    for values, weight, offset, _ in by_target:
        end = start + weight.size(-1)
        padded.append((values, pad(weight / scale, (start, num_features - end)), offset))
        start = end
    values, weight, offset = (pad_sequence(list(each)) for each in zip(*padded, strict=True))
    masses = PointMasses(*weight.shape)
    masses.values, masses.weight, masses.offset = values, weight, offset
    return masses if len(values) else None


def _nearest_mass(y: Tensor, masses: Tensor) -> Tensor:
    """Return indicators ``(N, A)`` of the mass that is nearest to each target."""
    if not len(masses):
        return y.new_empty(len(y), 0)
    return one_hot((y[:, None] - masses).abs().argmin(-1), len(masses)).to(y.dtype)


def _end_of_bulk(ordered: Tensor) -> Tensor:
    """Return the first of the sorted values, in their upper half, that a huge gap cuts off from the rest."""
    values, counts = ordered.unique_consecutive(return_counts=True)
    ends, gaps = values[:-1], values.diff()
    # For each end, the size and the deciles of the bulk that it would close.
    sizes = counts.cumsum(0)[:-1].double()
    low, median, high = (ordered[(share * (sizes - 1)).round().long()] for share in (0.1, 0.5, 0.9))
    reach = torch.maximum(ends - median, high - low)
    # A tail that already reaches far is a heavy one, in which wide gaps are normal.
    least_gaps = _MIN_GAP * (_ENOUGH_ROWS / sizes).clamp_min(1).square() * reach * reach / (high - low)
    are_few = torch.arange(len(ends), 0, -1, device=ends.device) < MIN_CELL + _MAX_SHARE * len(ordered)
    are_alike = values[-1] - values[1:] < gaps
    is_end = (2 * sizes > len(ordered)) & (gaps > least_gaps) & (are_few | are_alike)
    return ends[is_end][0] if is_end.any() else values[-1]
