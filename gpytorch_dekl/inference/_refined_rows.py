"""The rows of a refinement, and which of them are held out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._data.distinct import DistinctRows
from .._data.folds import hold_out
from .._data.groups import check_groups, find_groups
from .._data.reading import with_values
from .._data.rows import Rows
from .._data.source import Source
from .._data.summaries import Summary
from .._utils import collectives
from .._utils.collectives import Group
from ..training import FitRecord


def distinct_rows(
    source: Source, validation: Source | None, groups: Any, record: FitRecord, group: Group
) -> tuple[DistinctRows, Tensor]:
    """Return the rows of all ranks, and the keys of any held-out ones that cannot be known by their places."""
    split, keys, parts = record.split, torch.empty(0, dtype=torch.long, device="cpu"), [(source, False)]
    if record.was_over_ranks and group is None and (source.num_places or math.inf) < record.num_rows:
        raise ValueError(
            f"The model was fitted on {record.num_rows} rows of several processes, but these are {source.num_places}. "
            "Pass group= with each rank's own rows, or pass all the rows."
        )
    labels = None if groups is None else check_groups(groups, source.num_places)
    if split is not None:
        num_rows = len(split.is_held_out)
        has_places = source.num_places == num_rows and split.has_places_in(Summary.of(source.by_place(), num_rows))
        if all(collectives.gather(has_places, group)):
            parts = list(zip(source.split(split.is_held_out), (False, True), strict=True))
            labels = split.groups if labels is None else labels
            labels = None if labels is None else labels[split.is_held_out.argsort(stable=True)]
        else:
            keys = split.held_out_keys

    def read() -> Iterator[Rows]:
        chunks: Iterator[Rows] = (
            rows._replace(is_held_out=is_held_out)
            for part, is_held_out in parts
            for rows in (part.once() if labels is None else part.by_place())
        )
        if labels is not None:
            chunks = (rows._replace(group=own.to(rows.y.device)) for rows, own in with_values(chunks, labels))
        yield from chunks
        if validation is not None:
            yield from (rows._replace(is_held_out=True) for rows in validation.once())

    if group is None:
        return DistinctRows(read), keys
    return DistinctRows(lambda: (rows.to(source.placement) for rows in collectives.each_in_turn(read(), group))), keys


def choose_held_out(
    notes: Sequence[tuple[Summary, Tensor, Tensor]],
    known_keys: Tensor,
    are_windows: bool,
    are_labels: bool,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor | None, bool]:
    """Return the rows that calibrate, each row's subject or run if there are such, and whether the first are unseen.

    Args:
        notes: For each chunk, its summary, which of its rows the network has not seen, and their subjects or -1.
        known_keys: Those of further unseen rows.
        are_windows: Whether the rows overlap.
        are_labels: Whether the targets are.
        generator: The source of a fold, which is drawn if no row is unseen.
    """
    summaries, flags, subjects = zip(*notes, strict=True)
    summary, given = Summary.joined(summaries), torch.cat(subjects)
    is_unseen = torch.cat(flags) | torch.isin(summary.keys, known_keys)
    if (given >= 0).any():  # A validation row is a subject of its own.
        groups = given.where(given >= 0, -1 - torch.arange(len(given), device="cpu")).unique(return_inverse=True)[1]
        dependent: Tensor | None = groups
        is_unseen &= ~torch.isin(groups, groups[~is_unseen])
    else:
        copies, dependent = find_groups(summary, are_windows=are_windows, are_labels=are_labels)
        groups = copies if dependent is None else dependent
    if is_unseen.any():
        return is_unseen, dependent, True
    return hold_out(groups, summary.y, generator, are_labels=are_labels), dependent, False
