"""Exact inference with a Gaussian likelihood (section 2.1)."""

from collections.abc import Iterator
from typing import Any

import torch
from gpytorch import settings
from gpytorch.models import ApproximateGP
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from .._checks import broadcast_batch_shapes, check_count
from .._data import EMPTY_LOADER, Data, Rows, check_inputs, check_rows, unpack, with_noise
from .._modes import batch_norms
from .._weights import FullRank, condition
from ..variational._strategy import DEKLVariationalStrategy, MultiOutputStrategy


def log_evidence(model: ApproximateGP, data: Data, *, noise: Tensor | float, chunk_size: int | None = None) -> Tensor:
    """Return the exact log marginal likelihood of the data, summed over rows and outputs (section 2.1).

    It is differentiable in the network, the mean, the data and the noise, and it costs O(N·F²). The prior is that of
    ``model(x, prior=True)``. The network runs in its present mode.

    Args:
        model: A :class:`DEKL`, or another model with a :class:`DEKLVariationalStrategy`.
        data: ``(x, y)``, or a DataLoader of such pairs.
        noise: The noise variance: as for :meth:`DEKL.condition`. With a DataLoader it cannot vary by row.
        chunk_size: Hold the network's activations for only this many rows at a time. The backward pass recomputes them.

    Returns:
        A float64 tensor with the model's batch shape.

    Example:
        >>> model = DEKL(nn.Identity(), num_features=1)
        >>> x, y = torch.ones(1, 1), torch.zeros(1)
        >>> round(log_evidence(model, (x, y), noise=1.0).item(), 4)  # log N(0 | 0, 2)
        -1.2655
    """
    strategy = getattr(model, "variational_strategy", None)
    if not isinstance(strategy, DEKLVariationalStrategy):
        raise TypeError(
            f"log_evidence needs a model with a DEKLVariationalStrategy, got {type(model).__name__}. "
            "For an ExactGP, use ExactMarginalLogLikelihood."
        )
    if chunk_size is not None:
        check_count("chunk_size", chunk_size)
    _, evidence = observe(strategy, strategy._prior_weights(), data, noise=noise, chunk_size=chunk_size)
    return evidence.sum(-1) if isinstance(strategy, MultiOutputStrategy) else evidence


def observe(
    strategy: DEKLVariationalStrategy, weights: FullRank, data: Data, *, noise: Tensor | float, chunk_size: int | None
) -> tuple[FullRank, Tensor]:
    """Condition the weights on one chunk after another, and return them with the log probability of all the targets."""

    def update(weights: FullRank, rows: Rows) -> tuple[FullRank, Tensor]:
        offset, features = strategy._linear_model(rows.x)
        if not (features.isfinite().all() and offset.isfinite().all()):
            raise ValueError("The model's features or mean hold NaN or infinity. Check its weights and the scale of x.")
        assert rows.noise is not None
        targets, noise = (rows.y, rows.noise) if rows.row_dim == -1 else (rows.y.mT, rows.noise.mT)
        return condition(weights, features, targets, offset=offset, noise=noise)

    in_pieces = chunk_size is not None or isinstance(data, DataLoader)
    if in_pieces:
        _refuse_batch_statistics(strategy.model)
    terms = []
    for rows in _checked_rows(strategy, weights, data, noise):
        for chunk in rows.chunks(chunk_size):
            if in_pieces and torch.is_grad_enabled():
                # The tensor argument tells checkpoint which device's random state to replay for dropout.
                weights, term = checkpoint(lambda _, *args: update(*args), chunk.x, weights, chunk, use_reentrant=False)
            else:
                weights, term = update(weights, chunk)
            terms.append(term)
    if not terms:
        raise ValueError(EMPTY_LOADER)
    return weights, torch.stack(terms).sum(0)


def _checked_rows(strategy: DEKLVariationalStrategy, weights: FullRank, data: Data, noise: Any) -> Iterator[Rows]:
    batch_shape, num_outputs = weights.mean.shape[:-1], None
    if isinstance(strategy, MultiOutputStrategy):
        batch_shape, num_outputs = batch_shape[:-1], batch_shape[-1]
    from_loader = isinstance(data, DataLoader)
    for batch in data if from_loader else [data]:
        x, y = unpack(batch, device=weights.mean.device if from_loader else None)
        allow_nan = settings.observation_nan_policy.value() != "ignore"
        rows = check_rows(check_inputs(x), y, num_targets=num_outputs, allow_nan=allow_nan)
        broadcast_batch_shapes(y=rows.y.shape[: rows.row_dim], model=batch_shape)
        if from_loader and _varies_by_row(noise, rows):
            raise ValueError(
                f"noise of shape {tuple(noise.shape)} cannot follow a DataLoader's rows. Pass (x, y) instead."
            )
        yield with_noise(rows, noise, batch_shape=batch_shape)


def _varies_by_row(noise: Any, rows: Rows) -> bool:
    return isinstance(noise, Tensor) and noise.dim() >= -rows.row_dim and noise.size(rows.row_dim) > 1


def _refuse_batch_statistics(model: nn.Module) -> None:
    for module in batch_norms(model):
        if module.training:
            raise ValueError(
                f"{type(module).__name__} in training mode would make the result depend on the chunks. "
                "Call model.eval() first, or pass (x, y) without chunk_size."
            )
