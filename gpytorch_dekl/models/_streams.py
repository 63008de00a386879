"""Data for exact inference, one checked chunk at a time."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from gpytorch import settings
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DataLoader, DistributedSampler

from .. import _collectives
from .._checks import broadcast_batch_shapes, check_count
from .._collectives import Group
from .._data import (
    EMPTY_LOADER,
    Data,
    Rows,
    check_inputs,
    check_rows,
    fingerprint,
    is_on_disk,
    row_sampler,
    unpack,
    with_noise,
)
from .._modes import batch_norms
from .._weights import FullRank, Observations
from ..learners._sharded import sharded_ensembles
from ..variational._strategy import DEKLVariationalStrategy, MultiOutputStrategy

CHUNK_SIZE = 4096


@dataclass
class Stream:
    """A model's data, which may be larger than memory, and may be this rank's part of a ``group``'s.

    Attributes:
        num_rows: How many rows the latest pass saw on this rank.
    """

    strategy: DEKLVariationalStrategy
    data: Data
    noise: Any
    chunk_size: int | None
    group: Group
    num_rows: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.noise, list | tuple | np.ndarray):
            self.noise = torch.tensor(self.noise, dtype=torch.float64)
        if self.group is not None:
            self._check_ranks()
        self.from_loader = isinstance(self.data, DataLoader)
        self.from_disk = is_on_disk(self.data)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        elif self.from_disk:
            self.chunk_size = CHUNK_SIZE
        self.in_pieces = self.from_loader or self.chunk_size is not None or self.group is not None
        for layer in batch_norms(self.strategy.model) if self.in_pieces else ():
            if layer.training or not layer.track_running_stats:
                raise ValueError(
                    f"{type(layer).__name__} in training mode, or without running statistics, would make the result "
                    "depend on the chunks. Pass (x, y) with chunk_size=None, or use eval mode: call model.eval(), or "
                    "for fit, freeze the learners that hold it."
                )

    def summarize(self, weights: FullRank) -> Observations:
        """Return this rank's rows, reduced to at most F + 1 if there are several chunks."""
        summary = None
        for rows in self.chunks():
            observations = self.whiten(weights, rows)
            summary = observations if summary is None else Observations.join([summary, observations])
        if summary is None:
            raise ValueError(EMPTY_LOADER)
        return summary

    def pool(self, summary: Observations) -> Observations:
        """Join every rank's summary."""
        if self.group is None:
            return summary
        rows = Observations.join([summary]).rows()
        everyone = _collectives.stack(pad(rows, (0, 0, 0, rows.size(-1) - rows.size(-2))), self.group)
        rows = everyone.movedim(0, -3).flatten(-3, -2)
        return Observations(rows[..., :-1], rows[..., -1], *_collectives.total([summary.normaliser], self.group))

    def whiten(self, weights: FullRank, rows: Rows) -> Observations:
        """Run the model on a chunk."""
        offset, features = self.strategy._linear_model(rows.x)
        if not (features.isfinite().all() and offset.isfinite().all()):
            raise ValueError("The model's features or mean hold NaN or infinity. Check its weights and the scale of x.")
        assert rows.noise is not None
        targets, noise = (rows.y, rows.noise) if rows.row_dim == -1 else (rows.y.mT, rows.noise.mT)
        return Observations.whiten(weights, features, targets, offset=offset, noise=noise)

    def chunks(self) -> Iterator[Rows]:
        """Make one pass over the data."""
        self.num_rows, device = 0, self.strategy._variational_distribution.device
        for batch in self.data if self.from_loader else [self.data]:
            rows = self._check(*unpack(batch))
            self.num_rows += rows.num_rows
            for chunk in rows.chunks(self.chunk_size):
                yield chunk.to(device) if self.from_loader or self.from_disk else chunk

    def _check_ranks(self) -> None:
        _collectives.check_group(self.group)
        model, sampler = self.strategy.model, row_sampler(self.data)
        if sharded_ensembles(model):
            raise ValueError("A ShardedEnsemble needs the same rows on every rank, so leave out group=.")
        if isinstance(sampler, DistributedSampler) and sampler.total_size != len(cast(Sized, sampler.dataset)):
            raise ValueError(
                "This DistributedSampler repeats or drops rows to even out the ranks, so the result would not be "
                "exact. Give each rank Subset(dataset, range(rank, len(dataset), world_size))."
            )
        _collectives.require_same(
            self.group, **{"the model's weights": fingerprint(*model.parameters(), *model.buffers())}
        )

    def _check(self, x: Tensor, y: Tensor) -> Rows:
        batch_shape, num_outputs = torch.Size(self.strategy._variational_distribution.batch_shape), None
        if isinstance(self.strategy, MultiOutputStrategy):
            batch_shape, num_outputs = batch_shape[:-1], batch_shape[-1]
        allow_nan = settings.observation_nan_policy.value() != "ignore"
        rows = check_rows(check_inputs(x), y, num_targets=num_outputs, allow_nan=allow_nan)
        broadcast_batch_shapes(y=rows.y.shape[: rows.row_dim], model=batch_shape)
        if self.from_loader:
            self._check_loader_rows(rows)
            return rows._replace(noise=with_noise(next(rows.chunks(1)), self.noise, batch_shape=batch_shape).noise)
        rows = with_noise(rows, self.noise, batch_shape=batch_shape)
        if self.group is not None and rows.noise_varies and torch.is_grad_enabled() and self.noise.requires_grad:
            raise ValueError("With group=, a noise that varies by row can have no gradient. Detach it.")
        return rows

    def _check_loader_rows(self, rows: Rows) -> None:
        shape = tuple(getattr(self.noise, "shape", ()))
        if len(shape) >= -rows.row_dim and shape[rows.row_dim] > 1:
            raise ValueError(f"noise of shape {shape} cannot follow a DataLoader's rows. Pass (x, y) instead.")
        if rows.x.requires_grad or rows.y.requires_grad:
            raise ValueError(
                "No gradient can reach a DataLoader's rows. Pass (x, y), or move their source into the model."
            )
