"""A fit's whole state in one file, which does not depend on how the learners were split over ranks."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._files import archive, version1
from .._utils import collectives
from .._utils.random import default_generators
from ..learners import own_state, whole_state
from ._frozen import FrozenState
from ._run import Run
from ._states import Snapshot

_KIND = "checkpoint"
_KEYS = ("out_of_patience", "state", "good", "best", "optimizers", "losses", "random", "frozen", "schedulers")
# Formats 1 and 2 had no automatic fits.
_EARLIER_SETTINGS = {"use of epochs": True}


class Checkpoint:
    """Saves and resumes a run.

    Args:
        path: The file, which the first rank writes and every rank reads.
        run: The run.
        settings: What must be the same in order to resume.
        every: The number of epochs between writes.
    """

    def __init__(self, path: archive.FilePath, run: Run, settings: dict[str, Any], *, every: int) -> None:
        self.path, self.run, self.mll, self.every = Path(path), run, run.objective.mll, every
        # Buffers do not identify a model, as they may change their shapes.
        self._buffers = set(whole_state(self.mll, dict(self.mll.named_buffers(remove_duplicate=False))))
        trained = whole_state(
            self.mll, {name: each for name, each in self.mll.named_parameters() if each.requires_grad}
        )
        self.settings: dict[str, Any] = settings | {
            "optimizer": [
                (type(each).__name__, archive.plain(each.defaults.get("lr"))) for each in run.stepper.optimizers
            ],
            "modules": _stable_class_names(self.mll),
            "objective": [str(getattr(self.mll, name, None)) for name in ("num_data", "beta")],
            "weight_prior": [each.weight_prior for each in self.mll.modules() if hasattr(each, "weight_prior")],
            "model": {name: (value.shape, str(value.dtype)) for name, value in trained.items()},
        }
        if collectives.rank(run.ranks.group) == 0:
            archive.check_folder(self.path)
        names = {parameter: name for name, parameter in self.mll.named_parameters()}
        held = [
            [each for group in optimizer.param_groups for each in group["params"]]
            for optimizer in run.stepper.optimizers
        ]
        if any(parameter not in names for parameters in held for parameter in parameters):
            raise ValueError(
                "The optimizer holds parameters from outside the objective, which a checkpoint would lose."
            )
        self._names = [[names[parameter] for parameter in parameters] for parameters in held]
        self._generators = [*run.source.generators, *default_generators(run.objective.device)]
        self._frozen = FrozenState(self.path, run)

    def save(self) -> None:
        """Write the state after an epoch."""
        run, group = self.run, self.run.ranks.group
        frozen = self._frozen.save()
        content = {
            "settings": self.settings,
            "out_of_patience": run.out_of_patience,
            "state": {name: value for name, value in self.mll.state_dict().items() if name not in frozen},
            "frozen": self._frozen.checksum,
            "schedulers": archive.plain([each.state_dict() for each in run.stepper.schedulers]),
            "good": self._pack_snapshot(run.good),
            "average": run.average and self._pack_snapshot(run.average),
            "best": run.best and (self._pack_snapshot(run.best.snapshot), run.best.epoch, run.best.loss),
            "optimizers": [
                self._pack_optimizer(*pair) for pair in zip(run.stepper.optimizers, self._names, strict=True)
            ],
            "losses": (run.history.train_loss, run.history.validation_loss),
            "random": collectives.gather([generator.get_state() for generator in self._generators], group),
        }
        if collectives.rank(group) == 0:
            archive.save(self.path, _KIND, content)
        run.ranks.any(False)  # No rank goes on to read the file before it is there.

    def resume(self) -> None:
        """Load the file, if it exists."""
        run, group = self.run, self.run.ranks.group
        content = self._read() if self.path.exists() else None
        collectives.require_same(group, checkpoint_epochs=content and len(content["losses"][0]))
        if content is None:
            return
        self._check(content["settings"])
        self.mll.load_state_dict(self._frozen.load(content["frozen"]) | content["state"])
        self._frozen.note_state(is_saved=content["frozen"] is not None)
        for scheduler, state in zip(run.stepper.schedulers, content["schedulers"], strict=True):
            _load_scheduler(scheduler, state)
        run.good.load(own_state(self.mll, content["good"]))
        if run.average is not None:
            run.average.load(own_state(self.mll, content["average"]))
        for optimizer, names, packed in zip(run.stepper.optimizers, self._names, content["optimizers"], strict=True):
            self._load_optimizer(optimizer, names, packed)
        train, validation = content["losses"]
        for epoch, loss in enumerate(train):
            run.history._record(loss, None if validation is None else validation[epoch])
        if run.best is not None:
            state, best_epoch, best_loss = content["best"]
            run.best.snapshot.load(own_state(self.mll, state))
            run.best.epoch, run.best.loss = best_epoch.to(run.best.epoch), best_loss.to(run.best.loss)
            run.history.best_epoch = best_epoch
        states = content["random"][collectives.rank(group) % len(content["random"])]
        for generator, state in zip(self._generators, states, strict=False):
            if state.shape == generator.get_state().shape:  # Another kind of device has another kind of state.
                generator.set_state(state)
        run.out_of_patience = content["out_of_patience"]

    def _read(self) -> dict[str, Any]:
        """Return the content, if no key is missing."""
        with archive.reading(self.path, _KIND) as content:
            if content["format_version"] == 1:
                content = version1.checkpoint(content, self.settings["modules"], self._buffers)
            saved = _EARLIER_SETTINGS | content["settings"]
            settings = {name: saved[name] for name in self.settings}
            return {"settings": settings, "average": content.get("average"), **{key: content[key] for key in _KEYS}}

    def _check(self, saved: dict[str, Any]) -> None:
        for name, value in self.settings.items():
            # Rows that were split over another number of ranks cannot be compared.
            if value != saved[name] and (name != "data" or len(value) == len(saved[name])):
                detail = "" if name in ("model", "data") else f" ({saved[name]}, not {value})"
                raise ValueError(
                    f"{self.path} is from a run with other {name}{detail}. Delete it, or choose a new path."
                )

    def _pack_snapshot(self, snapshot: Snapshot) -> dict[str, Any]:
        return whole_state(self.mll, snapshot.saved)

    def _pack_optimizer(self, optimizer: Optimizer, names: list[str]) -> dict[str, Any]:
        """Key the state by parameter name rather than by place, which depends on the rank's learners."""
        packed = optimizer.state_dict()
        state = {f"{names[place]}:{key}": value for place, own in packed["state"].items() for key, value in own.items()}
        groups = [{key: group[key] for key in group.keys() - {"params"}} for group in packed["param_groups"]]
        return archive.plain({"state": whole_state(self.mll, state), "groups": groups})

    def _load_optimizer(self, optimizer: Optimizer, names: list[str], packed: dict[str, Any]) -> None:
        state: dict[int, dict[str, torch.Tensor]] = {}
        places = {name: place for place, name in enumerate(names)}
        for name_and_key, value in own_state(self.mll, packed["state"]).items():
            name, key = name_and_key.rsplit(":", 1)
            state.setdefault(places[name], {})[key] = value
        groups = zip(optimizer.state_dict()["param_groups"], packed["groups"], strict=True)
        optimizer.load_state_dict({"state": state, "param_groups": [own | saved for own, saved in groups]})


def has_fixed_epochs(path: archive.FilePath | None) -> bool:
    """Whether there is a checkpoint whose run had a number of epochs, given or by the default of its release."""
    if path is None or not Path(path).exists():
        return False
    with archive.reading(path, _KIND) as content:
        return (_EARLIER_SETTINGS | content["settings"])["use of epochs"]


def _load_scheduler(scheduler: LRScheduler, saved: dict[str, Any]) -> None:
    """Load a state, in which the scheduler's arrays have become lists."""
    own = scheduler.state_dict()
    arrays = {key: np.array(value, own[key].dtype) for key, value in saved.items() if type(own.get(key)) is np.ndarray}
    scheduler.load_state_dict(saved | arrays)


def _stable_class_names(mll: torch.nn.Module) -> list[str]:
    """Name the objective, its likelihood, and the public classes of torch and GPyTorch, which shapes do not show."""
    kinds = {type(each) for each in mll.modules() if type(each).__module__.startswith(("torch.nn.", "gpytorch."))}
    names = {kind.__name__ for kind in (*kinds, type(mll), type(mll.likelihood))}
    return sorted(name for name in names if not name.startswith("_"))
