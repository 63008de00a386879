"""A pure step, from the minibatch to Adam's update, as one graph with no guards."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import Optimizer

from .._data.source import Minibatch, Source
from .._utils.inputs import leaves, map_inputs
from .._utils.random import RandomState
from ._objective import Objective
from ._steps import Stepper

# A whole minibatch and a short last one. A DataLoader may give many shapes and strides, and each would cost seconds.
_MAX_LAYOUTS = 2
# Adam's traceable form divides by the learning rate. A step of this size is lost in rounding.
_LEAST_RATE = 1e-20


class TracedStep:
    """Takes the steps of a :class:`Stepper` whose optimisers are Adam's, and have their state already.

    The graph holds the parameters, the buffers and Adam's moments by reference, and all else as constants.
    """

    def __init__(self, objective: Objective, stepper: Stepper, source: Source, options: dict[str, Any]) -> None:
        self._objective, self._stepper, self._source, self._options = objective, stepper, source, options
        self._graphs: dict[tuple[Any, ...], Callable[..., list[Tensor]]] = {}

    def __call__(self, batch: Minibatch) -> Tensor:
        """Update the parameters from one minibatch, and return its loss."""
        tensors = [part for part in leaves(batch) if isinstance(part, Tensor)]
        layout = tuple((part.shape, part.stride(), part.dtype) for part in tensors)
        if layout not in self._graphs:
            if len(self._graphs) == _MAX_LAYOUTS:
                return self._stepper.step(self._loss, batch)
            self._graphs[layout] = self._compile(batch, [self._rates(), *tensors])
        (loss,) = self._graphs[layout](self._rates(), *tensors)
        self._stepper.end_step()
        return loss

    def _loss(self, batch: Minibatch) -> Tensor:
        return self._objective.loss(self._source.rows_of(batch))

    def _compile(self, batch: Minibatch, inputs: list[Tensor]) -> Callable[..., list[Tensor]]:
        graph = self._trace(batch, inputs)
        with torch.no_grad(), warnings.catch_warnings(), RandomState.capture(self._objective.device).replay():
            warnings.simplefilter("ignore", FutureWarning)  # The compiler warns of its own code.
            # torch.compile would trace the graph again, and its guards would cost as much as the step itself.
            with import_module("torch._dynamo.utils").get_metrics_context():  # A cache hit needs it in torch 2.7.
                return import_module("torch._inductor").compile(graph, inputs, self._options)

    def _trace(self, batch: Minibatch, inputs: list[Tensor]) -> torch.fx.GraphModule:
        def step(rates: Tensor, *tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)
            traced_batch = map_inputs(lambda part: next(remaining) if isinstance(part, Tensor) else part, batch)
            loss = self._stepper.differentiate(self._loss, traced_batch)
            with self._stepper.damping():
                _step_with_tensors(self._stepper.optimizers, rates)
            return [loss]

        # The trace runs on fake tensors, but adding a plain number to a count still reaches the real one.
        counts = [state["step"] for each in self._stepper.optimizers for state in each.state.values() if state]
        before = [count.clone() for count in counts]
        rewrites = {torch.ops.aten.bernoulli_.float: _draw_in_memory_order}
        try:
            return make_fx(step, rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
        finally:
            self._objective.mll.zero_grad()
            for count, value in zip(counts, before, strict=True):
                count.copy_(value)

    def _rates(self) -> Tensor:
        """Return each group's learning rate and two betas, ``(G, 3)``."""
        groups = [group for each in self._stepper.optimizers for group in each.param_groups]
        rates = [(max(group["lr"], _LEAST_RATE), *group["betas"]) for group in groups]
        return _table(tuple(tuple(map(float, row)) for row in rates), self._objective.device)


@lru_cache(maxsize=1)  # Rates seldom change, and making a tensor is a twentieth of a small step.
def _table(rows: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64, device=device)


def _draw_in_memory_order(mask: Tensor, p: float = 0.5) -> Tensor:
    """Fill dropout's mask as eager torch does. The compiler would fill it row by row, however it lies in memory."""
    in_order = mask.permute(sorted(range(mask.dim()), key=mask.stride, reverse=True))
    in_order.copy_(torch.bernoulli(in_order, p))
    return mask


@torch.no_grad()
def _step_with_tensors(optimizers: list[Optimizer], rates: Tensor) -> None:
    """Run torch's own Adam in its differentiable form, the one that never reads a number out of a tensor."""
    rows = iter(rates)
    for optimizer in optimizers:
        twin = copy.copy(optimizer)  # It shares the moments.
        twin.param_groups = [dict(group) for group in optimizer.param_groups]
        for group in twin.param_groups:
            lr, first, second = next(rows)
            group.update(lr=lr, betas=(first, second.detach().requires_grad_()))  # Or it would be read as a number.
            group.update(differentiable=True, fused=False, foreach=False)
        inspect.unwrap(type(twin).step)(twin)  # Without the profiler's marks.
