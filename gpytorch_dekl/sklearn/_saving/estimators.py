"""The file of a fitted estimator."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..._files import archive, parts
from ...models import DEKL
from .._columns.column import Column
from .._columns.levels import Level
from .._legacy import version1, version2
from .._summary import FitReport
from .networks import TABLE_KINDS, TableNetwork

_pack, _unpack = partial(parts.pack, kinds=TABLE_KINDS), partial(parts.unpack, kinds=TABLE_KINDS)


class FittedFunction(NamedTuple):
    """What a fit finds.

    Attributes:
        model: The latent function.
        noise: What turns it into the distribution of the target.
        novelty: Maps rows to their novelty scores. Version 1 had none.
    """

    model: DEKL
    noise: Any
    novelty: nn.Module | None


class FittedEstimator(NamedTuple):
    """All that an estimator saves.

    Attributes:
        options: The constructor's arguments.
        arrays: The fitted attributes that are NumPy arrays.
        columns: What each column holds.
        hidden_sizes: The widths that the fit used.
        function: See :class:`FittedFunction`.
        report: What the fit measured. Formats 1 to 3 have none.
    """

    options: dict[str, Any]
    arrays: dict[str, np.ndarray]
    columns: tuple[Column, ...]
    hidden_sizes: tuple[int, ...]
    function: FittedFunction
    report: FitReport | None


def save_estimator(path: archive.FilePath, kind: str, fitted: FittedEstimator) -> None:
    """Write the present format."""
    model, noise, novelty = fitted.function
    content = {
        "options": {name: _pack_option(value) for name, value in fitted.options.items()},
        "arrays": {name: _pack_array(array) for name, array in fitted.arrays.items()},
        "columns": archive.plain(fitted.columns),
        "hidden_sizes": archive.plain(fitted.hidden_sizes),
        "model": TableNetwork.pack_model(model),
        "noise": _pack(noise),
        "novelty": None if novelty is None else _pack(novelty),
        "report": None if fitted.report is None else _pack_report(fitted.report),
    }
    archive.save(path, kind, content)


def load_estimator(path: archive.FilePath, kind: str) -> FittedEstimator:
    """Read any format."""
    with archive.reading(path, kind) as content:
        if content["format_version"] == 1:
            columns, novelty = (Column("numbers", takes_missing=False),) * content["in_features"], None
            network, weights, offset, noise = version1.estimator(content)
            model = TableNetwork.model_of(_unpack(network), len(columns), weights, offset)
        else:
            model = TableNetwork.unpack_model(content["model"])
            content = version2.estimator(content, model.num_outputs) if content["format_version"] == 2 else content
            columns = tuple(_unpack_column(*column) for column in content["columns"])
            novelty = None if content["novelty"] is None else _unpack(content["novelty"])
            noise = _unpack(content["noise"])
        report = content["report"] if content["format_version"] > 3 else None
        return FittedEstimator(
            dict(content["options"]),
            {name: np.array(values, dtype=dtype) for name, (dtype, values) in content["arrays"].items()},
            columns,
            content["hidden_sizes"],
            FittedFunction(model, noise, novelty),
            None if report is None else FitReport(report["importances"], dict(report["scores"])),
        )


def _pack_report(report: FitReport) -> dict[str, Any]:
    return {"importances": report.importances, "scores": list(report.scores.items())}


def _unpack_column(kind: Any, levels: Any, *others: Any) -> Column:
    return Column(kind, tuple(Level(*level) for level in levels), *others)


def _pack_option(value: Any) -> Any:
    """Keep plain values. An object, such as a random state, served only the fit and becomes ``None``."""
    if isinstance(value, Mapping):
        return {archive.plain(key): _pack_option(part) for key, part in value.items()}
    if isinstance(value, list | tuple | range | torch.Size) or getattr(value, "ndim", 0) > 0:
        items = [_pack_option(part) for part in value]
        return None if None in items else items if isinstance(value, list) else tuple(items)
    value = archive.plain(value)
    return value if isinstance(value, str | int | float) else None


def _pack_array(array: np.ndarray) -> tuple[str, tuple[Any, ...]]:
    values = archive.plain((array.astype(np.int64) if array.dtype.kind in "Mm" else array).tolist())
    if unsafe := [value for value in values if type(value) not in (str, int, float, bool)]:
        raise TypeError(f"save takes labels that are strings or numbers, got {unsafe[0]!r}. Use pickle instead.")
    return array.dtype.str, values
