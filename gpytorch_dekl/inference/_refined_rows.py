"""The rows of a refinement, and which of them are held out."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._data.distinct import DistinctRows
from .._data.folds import hold_out, strata_of
from .._data.groups import check_groups, find_groups, run_length
from .._data.reading import with_values
from .._data.rows import Rows
from .._data.source import Source
from .._data.summaries import Summary
from .._utils import collectives
from .._utils.collectives import Group
from ..likelihoods import Response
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
            parts = [(source.select(~split.is_held_out), False), (source.select(split.is_held_out), True)]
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
        for rows in () if validation is None else validation.once():
            yield rows._replace(group=torch.full((rows.num_rows,), -1, device=rows.y.device), is_held_out=True)

    if group is None:
        return DistinctRows(read), keys
    return DistinctRows(lambda: (rows.to(source.placement) for rows in collectives.each_in_turn(read(), group))), keys


def groups_of(summary: Summary, given: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Number the rows that are held out together. Return the numbers again if those are subjects, or runs."""
    if given is not None:  # A validation row has -1, and is a subject of its own.
        groups = given.where(given >= 0, -1 - torch.arange(len(given), device="cpu")).unique(return_inverse=True)[1]
        return groups, groups
    groups = find_groups(summary)
    return groups, groups if run_length(summary) > 1 else None


def draw_held_out(groups: Tensor, y: Tensor, response: Response, generator: torch.Generator) -> Tensor:
    """Choose about a fifth of the rows. The only rows of a class cannot be predicted, and would veto any wide prior."""
    is_held_out = hold_out(groups, strata_of(y, are_labels=response.has_temperature), generator)
    return is_held_out & torch.isin(y, y[~is_held_out]) if response.has_temperature else is_held_out
