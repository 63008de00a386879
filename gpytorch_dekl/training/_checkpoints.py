"""A fit's whole state in one file, which does not depend on how the learners were split over ranks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import GreaterThan, Positive
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._data.source import Source
from .._files import archive
from .._utils import collectives
from ..learners import own_state, whole_state
from . import _old_checkpoints
from ._loop import Loop
from ._steps import Stepper

_KIND = "checkpoint"
_KEYS = ["format_version", "settings", "out_of_patience", "state", "frozen", "good", "average", "best", "held_out"]
_KEYS += ["optimizers", "schedulers", "losses", "random"]


def read_checkpoint(path: archive.FilePath | None) -> dict[str, Any] | None:
    """Return the content of the file in today's form, if there is one."""
    if path is None or not Path(path).exists():
        return None
    with archive.reading(path, _KIND) as content:
        content = _old_checkpoints.upgraded(content)
        return {key: content[key] for key in _KEYS}


class Checkpoint:
    """Saves and resumes a run. It refuses the file of another.

    Args:
        path: The file, which the first rank writes and every rank reads.
        content: What :func:`read_checkpoint` gave.
        mll: The objective.
        stepper: Its optimisers.
        settings: The options that must be the same in order to resume.
    """

    def __init__(
        self,
        path: archive.FilePath,
        content: dict[str, Any] | None,
        mll: nn.Module,
        stepper: Stepper,
        settings: dict[str, Any],
    ) -> None:
        self.path, self.mll, self._content, self._group = Path(path), mll, content, stepper.ranks.group
        trained = whole_state(mll, {name: each for name, each in mll.named_parameters() if each.requires_grad})
        self.settings: dict[str, Any] = settings | {
            "optimizer": [(type(each).__name__, archive.plain(each.defaults.get("lr"))) for each in stepper.optimizers],
            "modules": _stable_class_names(mll),
            "objective": [str(getattr(mll, name, None)) for name in ("num_data", "beta")],
            "weight_prior": [each.weight_prior for each in mll.modules() if hasattr(each, "weight_prior")],
            "model": {name: (value.shape, str(value.dtype)) for name, value in trained.items()},
        }
        if collectives.rank(self._group) == 0:
            archive.check_folder(self.path)
        self._names = {parameter: name for name, parameter in mll.named_parameters()}
        if any(parameter not in self._names for parameter in stepper.parameters()):
            raise ValueError(
                "The optimizer holds parameters from outside the objective, which a checkpoint would lose."
            )
        collectives.require_same(self._group, checkpoint_epochs=content and len(content["losses"][0]))
        if content is not None:
            self._check(content)

    def held_out(self, source: Source, *, are_labels: bool) -> Tensor | None:
        """Return the mask of this rank's rows that the saved run held out."""
        if self._content is None or source.num_places is None:
            return None
        if (masks := self._content["held_out"]) is None:
            return _old_checkpoints.held_out(source, are_labels=are_labels)
        # Rows that were split over another number of ranks have other places.
        if len(self._content["settings"]["data"]) != len(self.settings["data"]):
            return None
        return masks[collectives.rank(self._group) % len(masks)]

    def save(self, loop: Loop, generators: Sequence[torch.Generator], is_held_out: Tensor | None) -> None:
        """Write the state after an epoch."""
        whole = partial(whole_state, self.mll)
        content = {
            "settings": self.settings,
            "out_of_patience": loop.out_of_patience,
            "state": dict(self.mll.state_dict()),
            "good": whole(loop.good.saved),
            "average": loop.average and whole(loop.average.saved),
            "best": loop.best and (whole(loop.best.snapshot.saved), loop.best.epoch, loop.best.loss),
            "held_out": collectives.gather(is_held_out, self._group),
            "optimizers": [self._pack_optimizer(each) for each in loop.stepper.optimizers],
            "schedulers": archive.plain([each.state_dict() for each in loop.stepper.schedulers]),
            "losses": (loop.history.train_loss, loop.history.validation_loss),
            "random": collectives.gather([generator.get_state() for generator in generators], self._group),
        }
        if collectives.rank(self._group) == 0:
            archive.save(self.path, _KIND, content)
        loop.ranks.any(False)  # No rank goes on to read the file before it is there.

    def resume(self, loop: Loop, generators: Sequence[torch.Generator]) -> None:
        """Load the content, if there is any."""
        content, self._content, own = self._content, None, partial(own_state, self.mll)
        if content is None:
            return
        frozen = _old_checkpoints.frozen_state(self.path, content, self.mll.state_dict()) if content["frozen"] else {}
        self.mll.load_state_dict(frozen | content["state"])
        for scheduler, state in zip(loop.stepper.schedulers, content["schedulers"], strict=True):
            _load_scheduler(scheduler, state)
        for optimizer, packed in zip(loop.stepper.optimizers, content["optimizers"], strict=True):
            self._load_optimizer(optimizer, packed)
        loop.good.load(own(content["good"]))
        if loop.average is not None:
            loop.average.load(own(content["average"]))
        train, validation = content["losses"]
        for epoch, loss in enumerate(train):
            loop.history._record(loss, None if validation is None else validation[epoch])
        if loop.best is not None:
            state, loop.best.epoch, loop.best.loss = content["best"]
            loop.best.snapshot.load(own(state))
            loop.history.best_epoch = loop.best.epoch
        states = content["random"][collectives.rank(self._group) % len(content["random"])]
        for generator, state in zip(generators, states, strict=False):
            if state.shape == generator.get_state().shape:  # Another kind of device has another kind of state.
                generator.set_state(state)
        loop.out_of_patience = content["out_of_patience"]

    def _check(self, content: dict[str, Any]) -> None:
        saved = content["settings"]
        if content["format_version"] == 1:
            buffers = set(whole_state(self.mll, dict(self.mll.named_buffers(remove_duplicate=False))))
            saved = _old_checkpoints.settings_of_format_1(saved, self.settings["modules"], buffers)
        for name, value in self.settings.items():
            # Rows that were split over another number of ranks cannot be compared.
            if value != saved.get(name) and (name != "data" or len(value) == len(saved[name])):
                detail = "" if name in ("model", "data") else f" ({saved.get(name)}, not {value})"
                raise ValueError(
                    f"{self.path} is from a run with other {name}{detail}. Delete it, or choose a new path."
                )

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        return [self._names[each] for group in optimizer.param_groups for each in group["params"]]

    def _pack_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        """Key the state by parameter name rather than by place, which depends on the rank's learners."""
        packed, names = optimizer.state_dict(), self._names_in(optimizer)
        state = {f"{names[place]}:{key}": value for place, own in packed["state"].items() for key, value in own.items()}
        groups = [{key: group[key] for key in group.keys() - {"params"}} for group in packed["param_groups"]]
        return archive.plain({"state": whole_state(self.mll, state), "groups": groups})

    def _load_optimizer(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        places = {name: place for place, name in enumerate(self._names_in(optimizer))}
        for name_and_key, value in own_state(self.mll, packed["state"]).items():
            name, key = name_and_key.rsplit(":", 1)
            state.setdefault(places[name], {})[key] = value
        groups = zip(optimizer.state_dict()["param_groups"], packed["groups"], strict=True)
        optimizer.load_state_dict({"state": state, "param_groups": [own | saved for own, saved in groups]})


def _load_scheduler(scheduler: LRScheduler, saved: dict[str, Any]) -> None:
    """Load a state, in which the scheduler's arrays have become lists."""
    own = scheduler.state_dict()
    arrays = {key: np.array(value, own[key].dtype) for key, value in saved.items() if type(own.get(key)) is np.ndarray}
    scheduler.load_state_dict(saved | arrays)


def _stable_class_names(mll: torch.nn.Module) -> list[str]:
    """Name the objective, its likelihood, and the public classes of torch and GPyTorch, which shapes do not show."""
    kinds = {type(each) for each in mll.modules() if type(each).__module__.startswith(("torch.nn.", "gpytorch."))}
    kinds -= {GreaterThan, Positive}  # A fit with no epochs replaces them for a while.
    names = {kind.__name__ for kind in (*kinds, type(mll), type(mll.likelihood))}
    return sorted(name for name in names if not name.startswith("_"))
