"""The eager step, traced once for each shape of minibatch and compiled."""

import copy
import inspect
import random
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import Adam, AdamW, Optimizer

from .._utils.inputs import leaves, map_inputs
from .._utils.random import RandomState
from .._utils.sources import Minibatch, Source
from ._objective import Objective
from ._ranks import Ranks
from ._steps import Stepper

# A whole minibatch and a short last one. Padded text has a shape for every length, and each would cost seconds.
_MAX_SHAPES = 2
# Adam's traceable form divides by the learning rate. A step of this size is lost in rounding.
_LEAST_RATE = 1e-20
# What schedulers change. These are inputs of the graph, and an optimiser's other options are constants in it.
_SCHEDULED = ("lr", "betas")
# The oldest that is known to work. 2.4 cannot build the graph, and its tracer leaves tensors that cannot be saved.
_OLDEST_TORCH = "2.7"


class CompiledStep:
    """Takes the steps of a :class:`Stepper`. Where it cannot compile them, it warns once and takes them eagerly.

    The graph holds the parameters, the buffers and Adam's moments by reference. Any other optimiser steps after it.
    """

    def __init__(self, objective: Objective, ranks: Ranks, stepper: Stepper, source: Source) -> None:
        self._objective, self._stepper, self._source = objective, stepper, source
        self._inside = [each for each in stepper.optimizers if _is_plain_adam(each)]
        self._outside = [each for each in stepper.optimizers if each not in self._inside]
        self._graphs: dict[tuple[Any, ...], tuple[Callable[..., list[Tensor]], list[Tensor]]] = {}
        self._constants: dict[str, Any] = {}
        self._is_warm, self.is_active = False, True
        if torch.__version__ < _OLDEST_TORCH:
            self._give_up(f"it needs torch {_OLDEST_TORCH} or later")
        elif ranks.group is not None:
            self._give_up("the fit is split over several processes")
        elif torch.is_autocast_enabled(objective.device.type):
            self._give_up("autocast is on")
        elif not objective.is_plain:
            self._give_up(
                "it takes only the VariationalELBO of a DEKL with no priors, and a Gaussian, heteroscedastic, "
                "categorical or count likelihood"
            )

    def __call__(self, batch: Minibatch) -> Tensor:
        """Update the parameters from one minibatch, and return its loss."""
        tensors = [part for part in leaves(batch) if isinstance(part, Tensor)]
        shapes = tuple((part.shape, part.dtype) for part in tensors)
        if shapes in self._graphs:
            return self._finish(shapes, self._graphs[shapes][0](self._rates(), *tensors))
        if self._is_warm and len(self._graphs) < _MAX_SHAPES:
            try:
                outputs = self._compile_and_run(shapes, batch, tensors)
            except Exception as error:  # Tracing and compiling fail in many ways, all before anything is updated.
                self._give_up(_summary(error))
            else:
                return self._finish(shapes, outputs)
        self._is_warm = True  # The first step makes the optimisers' state, and raises any error that is the user's.
        return self._stepper.step(self._loss, batch, self._source.weight)

    def check_constants(self) -> None:
        """Give up if something that the graphs hold fixed has changed, as it does when a callback thaws a layer."""
        if self._graphs and (name := self._changed()) is not None:
            self._give_up(f"{name} changed during the fit")

    def _loss(self, batch: Minibatch) -> Tensor:
        return self._objective.loss(self._source.rows_of(batch))

    def _compile_and_run(self, shapes: tuple[Any, ...], batch: Minibatch, tensors: list[Tensor]) -> list[Tensor]:
        wanted: list[Tensor] = []

        def step(rates: Tensor, *given: Tensor) -> list[Tensor]:
            remaining = iter(given)
            traced_batch = map_inputs(lambda part: next(remaining) if isinstance(part, Tensor) else part, batch)
            loss = self._stepper.differentiate(self._loss, traced_batch, self._source.weight)
            _step_with_tensors(self._inside, rates)
            wanted.extend(each for group in _groups(self._outside) for each in group["params"] if each.grad is not None)
            return [loss, *(each.grad for each in wanted if each.grad is not None)]

        graph = self._trace(step, [self._rates(), *tensors])
        # The wrapper in C++ halves the time of a small step. Dropout draws what it would have drawn eagerly.
        options = {"cpp_wrapper": self._objective.device.type == "cpu", "fallback_random": True}
        with torch.no_grad(), warnings.catch_warnings(), RandomState.capture(self._objective.device).replay():
            warnings.simplefilter("ignore", FutureWarning)  # The compiler warns of its own code.
            # torch.compile would trace the graph again, and its guards would cost as much as the step itself.
            compiled = import_module("torch._inductor").compile(graph, [self._rates(), *tensors], options)
        outputs = compiled(self._rates(), *tensors)
        self._graphs[shapes] = compiled, wanted
        return outputs

    def _trace(self, step: Callable[..., list[Tensor]], inputs: list[Tensor]) -> torch.fx.GraphModule:
        """Trace with fake tensors, which hold no values, so that a branch on a value is an error."""
        mll, draws = self._objective.mll, _python_random_states()
        moments = [value for each in self._inside for state in each.state.values() for value in state.values()]
        # Arithmetic with a plain number, as in counting a step, still reaches the real tensor.
        before = {tensor: tensor.clone() for tensor in (*self._stepper.parameters(), *mll.buffers(), *moments)}
        self._constants = dict(self._read_constants())
        try:
            graph = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
        finally:
            mll.zero_grad()
            for tensor, value in before.items():
                tensor.data.copy_(value.detach())
        if (name := self._changed()) is not None:
            raise RuntimeError(f"a step changes {name}")
        if draws != _python_random_states():
            raise RuntimeError("the network draws random numbers outside torch")
        return graph

    def _finish(self, shapes: tuple[Any, ...], outputs: list[Tensor]) -> Tensor:
        loss, *gradients = outputs
        for parameter, gradient in zip(self._graphs[shapes][1], gradients, strict=True):
            parameter.grad = gradient
        self._stepper.advance(self._outside)
        return loss

    def _rates(self) -> Tensor:
        """Return each group's learning rate and two betas, ``(G, 3)``."""
        rates = [[max(group["lr"], _LEAST_RATE), *group["betas"]] for group in _groups(self._inside)]
        return torch.tensor(rates, dtype=torch.float64, device=self._objective.device)

    def _changed(self) -> str | None:
        now = dict(self._read_constants())
        return next((name for name in now | self._constants if now.get(name) != self._constants.get(name)), None)

    def _read_constants(self) -> Iterator[tuple[str, Any]]:
        for prefix, layer in self._objective.mll.named_modules():
            for name, value in (vars(layer) | layer._parameters | layer._buffers).items():
                if isinstance(value, Tensor):
                    yield f"{prefix}.{name}".lstrip("."), (id(value), value.requires_grad)
                elif isinstance(value, int | float | str):
                    yield f"{prefix}.{name}".lstrip("."), repr(value)
        for place, each in enumerate(self._inside):
            yield f"the state of optimiser {place}", [list(map(id, state.values())) for state in each.state.values()]
        for place, group in enumerate(_groups(self._inside)):
            for name, value in group.items():
                if name not in _SCHEDULED:
                    yield f"{name} in group {place} of the optimisers", len(value) if name == "params" else value
        yield "the number of optimised parameters", len(self._stepper.parameters())

    def _give_up(self, reason: str) -> None:
        self._graphs, self.is_active = {}, False
        warnings.warn(f"compile=True cannot apply, so fit trains eagerly. The reason: {reason}.", stacklevel=2)


def _summary(error: Exception) -> str:
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


def _is_plain_adam(optimizer: Optimizer) -> bool:
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer) in (Adam, AdamW) and not has_hooks


def _groups(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for each in optimizers for group in each.param_groups]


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


def _python_random_states() -> tuple[Any, ...]:
    _, keys, place, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), place
