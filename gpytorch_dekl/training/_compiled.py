"""The step of ``fit(compile=True)``: one trace while the step is pure, and otherwise ``torch.compile`` of the loss."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .._data.rows import Rows
from .._data.source import Minibatch, Source
from .._utils.inputs import leaves
from .._utils.warning import warn
from ._objective import Objective
from ._purity import constants
from ._ranks import Ranks
from ._steps import Stepper
from ._trace import TracedStep

# Dropout draws what it would have drawn eagerly.
_SAME_DRAWS: dict[str, Any] = {"fallback_random": True}
# Left to itself, torch.compile misses a hook that is added later, and takes NumPy's draws from torch's generator.
_FAITHFUL = {"skip_nnmodule_hook_guards": False, "trace_numpy": False}


class CompiledStep:
    """Takes the steps of a :class:`Stepper`."""

    def __init__(self, objective: Objective, stepper: Stepper, source: Source) -> None:
        self._objective, self._stepper, self._source = objective, stepper, source
        self._traced = TracedStep(objective, stepper, source, _trace_options(objective.device))
        self._guarded = torch.compile(objective.loss, options=_SAME_DRAWS)
        self._config = import_module("torch._dynamo").config
        self._is_warm = False
        self._constants: list[Any] | None = None  # What the trace holds fixed, for as long as it applies.

    def __call__(self, batch: Minibatch) -> Tensor:
        """Update the parameters from one minibatch, and return its loss."""
        if self._constants is not None:
            return self._traced(batch)
        rows = self._source.rows_of(batch)
        if not self._is_warm:
            return self._first_step(rows)
        return self._stepper.step(self._guarded_loss, rows)

    def start_epoch(self) -> None:
        """Leave the trace for good if a callback has changed what it holds fixed."""
        if self._constants is not None and self._constants != constants(self._objective.mll, self._stepper):
            self._constants = None

    def _first_step(self, rows: Rows) -> Tensor:
        """Step eagerly, which makes the optimisers' state and raises any error that is the user's."""
        loss = self._stepper.step(self._objective.loss, rows)
        self._is_warm = True
        # A gradient that flows on into the data leaves the step.
        if not any(isinstance(part, Tensor) and part.requires_grad for part in leaves(rows)):
            self._constants = constants(self._objective.mll, self._stepper)
        return loss

    def _guarded_loss(self, rows: Rows) -> Tensor:
        with self._config.patch(_FAITHFUL):
            return self._guarded(rows)


def compiled_step(objective: Objective, stepper: Stepper, source: Source) -> CompiledStep | None:
    """Return the step, or warn why this fit cannot have one."""
    reason = _obstacle(objective, stepper.ranks)
    if reason is None:
        return CompiledStep(objective, stepper, source)
    warn(f"compile=True cannot apply, so fit trains eagerly. The reason: {reason}.")
    return None


def _obstacle(objective: Objective, ranks: Ranks) -> str | None:
    if ranks.group is not None:
        return "the fit is split over several processes"
    if torch.is_autocast_enabled(objective.device.type):
        return "autocast is on"
    if not objective.is_plain:
        return (
            "it takes only the VariationalELBO of a DEKL with no priors, and a Gaussian, heteroscedastic, "
            "categorical or count likelihood"
        )
    try:  # Now, as a step that fails halfway cannot be taken again.
        torch.compile(_double, options=_trace_options(objective.device))(torch.ones(1, device=objective.device))
    except RuntimeError as error:
        return f"torch cannot compile on this machine ({str(error).strip().splitlines()[0]})"
    return None


def _double(x: Tensor) -> Tensor:
    return 2 * x


def _trace_options(device: torch.device) -> dict[str, Any]:
    return _SAME_DRAWS | {"cpp_wrapper": device.type == "cpu"}  # That halves the time of a small step.
