"""The reader of checkpoints of formats 1 to 3. It is frozen: those releases' constants are written out here."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._data.copies import label_copies
from .._data.folds import Folds
from .._data.source import Source
from .._data.summaries import Summary
from .._files import archive
from .._utils.checksums import fingerprint


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that an earlier format lacked. Formats 1 and 2 had no fits without epochs."""
    settings = {"use of epochs": True, "scheduler": [], "max_grad_norm": None} | content["settings"]
    settings["modules"] = [name for name in settings["modules"] if name not in ("GreaterThan", "Positive")]
    return {"schedulers": (), "frozen": None, "average": None, "held_out": None} | content | {"settings": settings}


def settings_of_format_1(settings: dict[str, Any], modules: list[str], buffers: set[str]) -> dict[str, Any]:
    """That release also listed classes that are not public, and the buffers among the parameters."""
    model = {name: value for name, value in settings["model"].items() if name not in buffers}
    return settings | {"modules": sorted(set(settings["modules"]) & set(modules)), "model": model}


def frozen_state(checkpoint: Path, content: dict[str, Any], own: dict[str, Any]) -> dict[str, Tensor]:
    """Return the frozen trunk that formats 2 and 3 wrote to a second file. A model that has it needs no file."""
    state = {name: own[name] for name in sorted(own.keys() - content["state"].keys())}
    if fingerprint(*state.values()) == content["frozen"]:
        return state
    if (path := checkpoint.with_name(f"{checkpoint.name}.frozen")).exists():
        with archive.reading(path, "frozen part of a checkpoint") as saved:
            if saved["checksum"] == content["frozen"]:
                return dict(saved["state"])
    raise ValueError(
        f"The checkpoint is from a run with other frozen weights, and {path} does not hold them. Restore that file, or "
        "build the model with the same weights."
    )


def held_out(source: Source, *, are_labels: bool) -> Tensor:
    """Return the rows that format 3 held out, and did not record.

    It read them in the order of their batches, and ordered the classes by a hash of their labels.
    """
    summary = Summary.of(source.once(), source.num_places or 0)
    groups, bits = label_copies(summary.x, summary.y[:, None]), summary.y.float().view(torch.int32).long()
    hashes = (bits ^ (bits >> 16)) * 6364136223846793005 % 2**53
    strata = hashes.unique(return_inverse=True)[1] if are_labels else None
    folds = Folds.draw(torch.ones_like(summary.y), 6, torch.Generator().manual_seed(0), groups=groups, strata=strata)
    return source.by_place_of(torch.isin(groups, groups[folds.parts()[0][:4096]]))


def with_validation(content: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Let a run that held out rows of a stream, as format 3 did by their values, go on with validation data."""
    saved = content["settings"]
    if content["format_version"] > 3 or saved["use of epochs"] or saved["use of validation"]:
        return content
    state, epoch, loss = content["best"]
    changes = {name: settings[name] for name in ("use of validation", "data")}
    return content | {"settings": saved | changes, "best": (state, epoch, torch.full_like(loss, torch.inf))}
