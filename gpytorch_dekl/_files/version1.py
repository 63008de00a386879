"""The reader of the checkpoints of format version 1. It is frozen."""

from typing import Any

from torch import Tensor

State = dict[str, Tensor]


def take(state: State, prefix: str) -> State:
    """Return the entries under a prefix, without it."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def checkpoint(content: dict[str, Any], modules: list[str], buffers: set[str]) -> dict[str, Any]:
    """Return a checkpoint in today's form, for a model with these public classes and these buffers."""
    settings: dict[str, Any] = {**content["settings"], "scheduler": [], "max_grad_norm": None}
    # That release also listed every other class, and the buffers among the parameters.
    settings["modules"] = sorted(set(settings["modules"]) & set(modules))
    settings["model"] = {name: value for name, value in settings["model"].items() if name not in buffers}
    return {**content, "settings": settings, "schedulers": (), "frozen": None}
