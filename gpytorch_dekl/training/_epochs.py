"""The minibatches, the step and the held-out score with which ``fit`` calls the loop."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._data.rows import Rows
from .._data.source import Source
from .._utils.memory import CHUNK_ROWS
from ._batch_mode import independent_shape
from ._compiled import compiled_step
from ._loop import Loop
from ._objective import Objective
from ._states import Patience
from ._steps import Stepper

# Enough rows to give every parameter a gradient.
_PROBE_ROWS = 32
# When a fit with no epochs stops. The gain is in nats a row.
_PATIENCE = Patience(epochs=30, steps=500, least_gain=0.001)


def objective_loop(
    objective: Objective,
    stepper: Stepper,
    source: Source,
    held_out: Source | None,
    is_automatic: bool,
    *,
    batch_size: int,
    patience: int | None,
    compile: bool,
) -> Loop:
    """Return the loop of one call of :func:`fit`. It is automatic if that was given no epochs."""
    mll, ranks = objective.mll, stepper.ranks
    ranks.share_state(must_agree=False)
    stepper.weight = source.weight
    if held_out is not None or stepper.max_grad_norm is not None:
        stepper.models = independent_shape(objective, (held_out or source).sample(_PROBE_ROWS))
    compiled = compiled_step(objective, stepper, source) if compile else None
    loss = None if objective.is_evidence else ranks.synchronised(objective.loss)

    def minibatches(epoch: int) -> Iterator[tuple[Any, int]]:
        if compiled is not None:
            compiled.start_epoch()
        num_rows = 0
        for batch in source.minibatches(epoch):
            size = len(batch) if isinstance(batch, Tensor) else batch.num_rows
            num_rows += size
            yield batch, size
        objective.check_num_data(num_rows)

    def step(batch: Any) -> Tensor:
        if loss is None:  # Under the evidence an epoch is one step on all the rows, and q follows exactly.
            value = stepper.step(lambda _: -mll(source, group=ranks.row_group), None)
            mll._set_posterior(source, ranks.row_group)
            return value
        # Tensors were compared before the first epoch, and the ranks' weights are compared after each.
        with ranks.skipping_input_checks(source.whole is not None):
            return stepper.step(loss, source.rows_of(batch))

    def mean_over_held_out(function: Callable[[Rows], Tensor]) -> Tensor:
        assert held_out is not None
        chunks = held_out.chunks(max(batch_size, CHUNK_ROWS))  # It keeps no graph, so it can afford more rows.
        return ranks.mean(*zip(*((function(rows), rows.num_rows) for rows in chunks), strict=True))

    def score() -> Tensor:
        if not (is_automatic and objective.can_calibrate and objective.response.is_gaussian):
            return mean_over_held_out(objective.score)
        # The calibration will set the variance, so it counts at the level that suits these rows best.
        share_known, squares = mean_over_held_out(objective.squared_errors)
        variance = (squares / share_known).clamp_min(torch.finfo(squares.dtype).tiny)
        return 0.5 * (2 * math.pi * math.e * variance).log().nansum(-1)

    return Loop(
        mll,
        stepper,
        (lambda _: [(None, 1)]) if objective.is_evidence else minibatches,
        compiled or step,
        score=None if held_out is None else score,
        # Steps on all the rows at once have no noise to average out.
        averages=is_automatic and not (objective.is_exact or objective.is_evidence),
        patience=_PATIENCE if is_automatic and patience is None else Patience(patience or math.inf),
        # Under the evidence, only the state at the start of an epoch has a q that belongs to its learners.
        whole_epochs=objective.is_evidence,
    )
