"""Exact inference, one chunk of rows at a time."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from gpytorch import settings
from gpytorch.models import ApproximateGP
from torch import Tensor
from torch.nn.functional import pad

from .._data.reading import Data, open_source
from .._data.rows import Rows, check_inputs, check_rows
from .._data.source import Source
from .._utils import collectives
from .._utils.checks import broadcast_batch_shapes, check_computed, check_count
from .._utils.checksums import fingerprint
from .._utils.collectives import Group
from .._utils.inputs import Inputs, Placement
from .._utils.memory import CHUNK_SIZE
from .._utils.modes import batch_norms, evaluating
from .._weights import FullRank, WhitenedRows, unwhiten
from ..learners import sharded_ensembles
from ._interface import layout_of, offset_and_features


class Stream:
    """A model's data, which may be larger than memory, and may be this rank's part of a ``group``'s.

    Args:
        model: Its inputs are checked against this.
        data: The rows.
        noise: Their variances.
        chunk_size: The most rows at a time.
        group: The ranks that each hold some of them.
        check_targets: Makes rows of checked inputs and their targets. By default each output has a real target.

    Attributes:
        num_rows: How many rows the latest pass saw on this rank.
    """

    def __init__(
        self,
        model: ApproximateGP,
        data: Data,
        noise: Tensor | float,
        chunk_size: int | None,
        group: Group,
        check_targets: Callable[[Inputs, Tensor], Rows] | None = None,
    ) -> None:
        self.model, self.group, self.num_rows = model, group, 0
        allow_nan = settings.observation_nan_policy.value() != "ignore"
        self._check_targets = check_targets or partial(check_rows, num_targets=layout_of(model)[1], allow_nan=allow_nan)
        if group is not None:
            self._check_group()
        source = open_source(data, Placement.of(model))
        if not isinstance(data, Source):
            source.check_with(self._check)
        self.source = source.with_noise(noise, layout_of(model)[0])
        if group is not None:
            weights = fingerprint(*model.parameters(), *model.buffers())
            collectives.require_same(group, **{"the model's weights": weights})
        if chunk_size is not None:
            check_count("chunk_size", chunk_size)
        elif source.whole is not None and not source.in_memory:
            chunk_size = CHUNK_SIZE
        self.chunk_size = chunk_size
        self.in_pieces = source.whole is None or chunk_size is not None or group is not None
        if self.in_pieces:
            self._check_pieces()

    def posterior(self, weights: FullRank) -> FullRank:
        """Return the weights after they have seen the rows."""
        return unwhiten(weights, self.pool(self.summarize(weights)).solve()[0])

    def summarize(self, weights: FullRank) -> WhitenedRows:
        """Return this rank's rows, reduced to at most F + 1 if there are several chunks."""
        parts = (self.whiten(weights, rows) for rows in self.chunks())
        summary = next(parts)
        for observations in parts:
            summary = WhitenedRows.join([summary, observations])
        return summary

    def pool(self, summary: WhitenedRows) -> WhitenedRows:
        """Join every rank's summary."""
        if self.group is None:
            return summary
        rows = WhitenedRows.join([summary]).rows()
        everyone = collectives.stack(pad(rows, (0, 0, 0, rows.size(-1) - rows.size(-2))), self.group)
        rows = everyone.movedim(0, -3).flatten(-3, -2)
        return WhitenedRows(rows[..., :-1], rows[..., -1], *collectives.total([summary.normaliser], self.group))

    def whiten(self, weights: FullRank, rows: Rows) -> WhitenedRows:
        """Run the model on a chunk."""
        offset, features = map(check_computed, offset_and_features(self.model, rows.x))
        assert rows.noise is not None
        targets, noise = (rows.y, rows.noise) if rows.row_dim == -1 else (rows.y.mT, rows.noise.mT)
        return WhitenedRows.whiten(weights, features, targets, offset=offset, noise=noise)

    def chunks(self) -> Iterator[Rows]:
        """Make one pass over the data."""
        self.num_rows = 0
        for rows in self.source.chunks(self.chunk_size):
            self.num_rows += rows.num_rows
            yield rows

    def _check(self, x: Inputs, y: Tensor, *others: Tensor) -> Rows:
        if others:
            raise TypeError("Data must be a pair (x, y) here, but got 3 items. Pass the variances as noise=.")
        rows = self._check_targets(check_inputs(x, handles_nan=self._handles_nan), y)
        broadcast_batch_shapes(y=rows.y.shape[: rows.row_dim], model=layout_of(self.model)[0])
        return rows

    @torch.no_grad()
    def _handles_nan(self, x: Inputs) -> bool:
        with evaluating(self.model):
            parts = offset_and_features(self.model, Placement.of(self.model).inputs(x))
        return all(part.isfinite().all() for part in parts)

    def _check_group(self) -> None:
        collectives.check_group(self.group)
        if sharded_ensembles(self.model):
            raise ValueError("A ShardedEnsemble needs the same rows on every rank, so leave out group=.")

    def _check_pieces(self) -> None:
        for layer in batch_norms(self.model):
            if layer.training or not layer.track_running_stats:
                raise ValueError(
                    f"{type(layer).__name__} in training mode, or without running statistics, would make the result "
                    "depend on the chunks. Pass (x, y) with chunk_size=None, or use eval mode: call model.eval(), or "
                    "for fit, freeze the learners that hold it."
                )
        rows, noise = self.source.whole, self.source.tensors()[0]
        if self.group is not None and rows and rows.noise_varies and torch.is_grad_enabled() and noise.requires_grad:
            raise ValueError("With group=, a noise that varies by row can have no gradient. Detach it.")
