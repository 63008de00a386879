"""Which rows each member trains on, and which it holds out.

Groups of rows lie round a circle in random order, with the classes evenly spread, and a fold is an arc of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .._utils.memory import CHUNK_SIZE
from .._utils.privacy import MIN_CELL
from .._utils.random import permutation

# With their overlap, each of this many folds is a fifth of the rows.
NUM_FOLDS = 6
# Neighbouring members both hold out some rows, which shows how much they disagree on rows that neither has seen.
_OVERLAP = 0.25
# With this many such rows, what they show is believed by half.
_PRIOR_PAIRS = 50


class Folds(NamedTuple):
    """Row numbers for K members. Every row is held out by some member.

    Attributes:
        train: ``(K, n)``. A row is repeated in proportion to its weight.
        padded: The held-out rows ``(K, m)``, with filling where a member has fewer.
        is_held_out: Which of those are not filling.
        row_weight: How much each row counts when an error is measured, ``(N,)``.
        groups: Each row's group, numbered from 0, if rows share any.
        origin: Each row's number before any :meth:`sample`, ``(N,)``.
    """

    train: Tensor
    padded: Tensor
    is_held_out: Tensor
    row_weight: Tensor
    groups: Tensor | None
    origin: Tensor

    @property
    def num_groups(self) -> int:
        """The number of independent rows or groups."""
        return len(self.origin) if self.groups is None else int(self.groups.max()) + 1

    @property
    def held_out(self) -> Tensor:
        """The held-out rows of each member in turn, ``(M,)``."""
        return self.padded[self.is_held_out]

    @property
    def weight(self) -> Tensor:
        """The weights of :attr:`held_out`, which sum to 1."""
        weight = self.row_weight[self.held_out]
        return weight / weight.sum()

    @classmethod
    def draw(
        cls,
        weight: Tensor,
        num_members: int,
        generator: torch.Generator,
        *,
        groups: Tensor | None = None,
        strata: Tensor | None = None,
        blocks: Tensor | None = None,
    ) -> "Folds":
        """Lay two or more groups round a circle at random, and let each member hold out an arc.

        Args:
            weight: Positive row weights.
            num_members: K, at least 2.
            generator: The source of the order.
            groups: Each row's group. By default every row is its own.
            strata: Each row's class. Every arc gets its part of each.
            blocks: Each row's part of a partition that the user has chosen. Blocks are laid out in place of groups.
        """
        rows = torch.arange(len(weight), device=weight.device)
        groups = rows if groups is None else groups.unique(return_inverse=True)[1]
        blocks = groups if blocks is None else blocks.unique(return_inverse=True)[1]
        num_blocks = int(blocks.max()) + 1
        place, by_place = _circle(blocks, strata, generator).argsort()[blocks].sort(stable=True)

        starts = [member * num_blocks // num_members for member in range(num_members)]
        in_arcs = [(place - start) % num_blocks < _arc(num_blocks, num_members) for start in starts]
        size = max(int((~in_arc).sum()) for in_arc in in_arcs)
        train = torch.stack([resample(by_place[~in_arc], weight, size) for in_arc in in_arcs])
        # A few rows cannot show an error, whatever their weight.
        capped = weight.clamp_max(weight.topk(min(MIN_CELL, len(weight))).values[-1])
        parts = _padded([by_place[in_arc] for in_arc in in_arcs])
        return cls(train, *parts, capped, groups if groups.max() + 1 < len(rows) else None, rows)

    def sample(self, size: int, generator: torch.Generator) -> "Folds":
        """Return the held-out parts of at most ``size`` random rows, numbered anew."""
        if len(self.origin) <= size:
            return self
        rows = permutation(len(self.origin), self.origin.device, generator)[:size].sort().values
        parts = _padded([torch.searchsorted(rows, part[torch.isin(part, rows)]) for part in self.parts()])
        groups = None if self.groups is None else self.groups[rows].unique(return_inverse=True)[1]
        return Folds(self.train, *parts, self.row_weight[rows], groups, self.origin[rows])

    def effective_rows(self, is_known: Tensor | bool = True) -> float:
        """Return how many independent rows of equal weight these, or the known ones ``(N,)``, are worth."""
        weight = self.row_weight * is_known
        return min(self.num_groups, (weight.sum().square() / weight.square().sum()).item())

    def scatter(self, means: Tensor, unit: Tensor | None = None) -> Tensor:
        """Return the variance between the members, from their means ``(M, ...)`` at rows that two have held out.

        Args:
            means: At :attr:`held_out`.
            unit: The variances in which to measure it, ``(M,)``.
        """
        first, second = self.shared_rows()
        squares = (means[first] - means[second]).square()
        squares = squares if unit is None else 2 * squares / (unit[first] + unit[second])
        weight = nn.functional.normalize(self.weight[first], p=1, dim=0)
        return 0.5 * (1 - 1 / len(self.train)) * weight @ squares

    def merged_loss(
        self, loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor, *, is_positive: bool = True
    ) -> Tensor:
        """Estimate the mean loss of the members' average, which has no held-out rows of its own.

        The rows that two members held out show what averaging two gains. For k, the gain goes as 1 - 1/k.

        Args:
            loss: From outputs and targets to the loss of each row. NaN is left out.
            outputs: The members' at :attr:`held_out`, ``(M, ...)``.
            targets: ``(M, ...)``.
            is_positive: Whether the loss is, so that the gain is a ratio. That of a density is a difference.
        """
        first, second = self.shared_rows()
        alone = loss(outputs, targets).nan_to_num().reshape(len(outputs), -1).sum(-1)
        mean_alone = self.weight @ alone
        if not len(first):
            return mean_alone
        paired = loss((outputs[first] + outputs[second]) / 2, targets[first]).nan_to_num().reshape(len(first), -1)
        weight, belief = self.weight[first], self.belief_in_pairs()
        growth = 2 * (1 - 1 / len(self.train))
        if not is_positive:
            gain = weight @ ((alone[first] + alone[second]) / 2 - paired.sum(-1)) / weight.sum()
            return mean_alone - growth * gain * belief
        # The prior is rows with the mean loss and no gain, so pairs that have little of the loss have little say.
        prior = (1 / belief - 1) * weight.sum() * mean_alone + torch.finfo(alone.dtype).tiny
        together = weight @ paired.sum(-1) + prior
        apart = weight @ (alone[first] + alone[second]) / 2 + prior
        return mean_alone * (together / apart) ** growth

    def belief_in_pairs(self) -> float:
        """Return how far to believe what the rows that two members held out show, from 0 to 1."""
        num_pairs = len(self.shared_rows()[0]) * self.num_groups / len(self.origin)
        return num_pairs / (num_pairs + _PRIOR_PAIRS)

    def parts(self) -> list[Tensor]:
        """Return each member's held-out rows."""
        return [rows[is_real] for rows, is_real in zip(self.padded, self.is_held_out, strict=True)]

    def by_row(self, values: Tensor) -> Tensor:
        """Turn values ``(M, ...)`` at the held-out rows into their mean for each row, ``(N, ...)``."""
        counts = self.held_out.bincount()
        totals = values.new_zeros(len(counts), *values.shape[1:]).index_add(0, self.held_out, values)
        return totals / counts.view(-1, *[1] * (values.dim() - 1))

    def shared_rows(self) -> tuple[Tensor, Tensor]:
        """Return the two places in :attr:`held_out` of each row that is there twice."""
        rows, places = self.held_out.sort(stable=True)
        repeats = rows[1:] == rows[:-1]
        return places[:-1][repeats], places[1:][repeats]


def hold_out(groups: Tensor, y: Tensor, generator: torch.Generator, *, are_labels: bool) -> Tensor:
    """Return the mask of one fold: a fifth of the groups, or at most 4,096. One group alone gives none.

    Args:
        groups: Each row's, numbered from 0.
        y: The targets, ``(N,)``. The fold gets its part of each of their strata.
        generator: The source of the order.
        are_labels: Whether they are. The only rows of a class stay out of the fold, as they could not be predicted.
    """
    order = _circle(groups, strata_of(y, are_labels=are_labels), generator)
    is_held_out = torch.isin(groups, order[: min(_arc(len(order), NUM_FOLDS), len(order) - 1, CHUNK_SIZE)])
    return is_held_out & torch.isin(y, y[~is_held_out]) if are_labels else is_held_out


def strata_of(y: Tensor, *, are_labels: bool) -> Tensor:
    """Return the classes of targets ``(N,)``: their labels, or else whether each is above the median.

    Where events are rare, those are the events.
    """
    return y.unique(return_inverse=True)[1] if are_labels else (y > y.nanmedian()).long()


def resample(rows: Tensor, weight: Tensor, size: int) -> Tensor:
    """Pick rows in proportion to their weights, at even steps. With equal weights, ``len(rows)`` picks are all rows."""
    cumulative = weight[rows].cpu().cumsum(0).to(weight)  # Deterministic mode refuses this sum on a GPU.
    return rows[torch.searchsorted(cumulative, (torch.arange(size).to(cumulative) + 0.5) / size * cumulative[-1])]


def _padded(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(parts, batch_first=True, padding_value=-1)
    return padded.clamp_min(0), padded >= 0


def _arc(num_blocks: int, num_folds: int) -> int:
    """Return the number of blocks in a fold."""
    return max(round((1 + _OVERLAP) * num_blocks / num_folds), -(-num_blocks // num_folds))


def _circle(blocks: Tensor, strata: Tensor | None, generator: torch.Generator) -> Tensor:
    """Return the blocks in random order, but that those of each stratum are evenly spread."""
    order = permutation(int(blocks.max()) + 1, blocks.device, generator)
    if strata is None:
        return order
    classes, by_class = torch.zeros_like(order).scatter_reduce(0, blocks, strata, "amax")[order].sort(stable=True)
    counts = classes.bincount()
    rank = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[classes]
    # Each class starts at its own point, or all classes of one row would meet in the same arc.
    start = (classes.double() + 0.5) / len(counts)
    return order[by_class][((rank + start) / counts[classes]).argsort(stable=True)]
