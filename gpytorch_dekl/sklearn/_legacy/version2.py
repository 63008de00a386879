"""The reader of what format version 2 stored in another way than today's. It is frozen."""

from typing import Any

from torch import Tensor

from ..._files.parts import constructor_arguments
from .._columns.column import Column
from .._columns.levels import Level
from .._targets.linearised import Linearised
from .._targets.observation import ObservationModel
from .links import ProbitSoftmax


def estimator(content: dict[str, Any], num_outputs: int | None) -> dict[str, Any]:
    """Return an estimator's file in today's form. One with no scorer of novelty had come from format 1."""
    columns = [_column(*column, takes_missing=content["novelty"] is not None) for column in content["columns"]]
    noise = content["noise"]
    if noise["name"] == "probit_softmax":  # It had no calibration.
        given = {"num_classes": num_outputs, **noise["arguments"]}
        noise = {**noise, "arguments": given, "state": ProbitSoftmax(**given).state_dict()}
    return {**content, "columns": columns, "noise": noise}


class UncentredObservation(ObservationModel):
    """That of format 2. Its latent mean never moves, and its mean of y leaves out the extrapolation variance."""

    def _widened(self, mean: Tensor, usual_variance: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, self._bulk(mean, usual_variance)[0], self._bulk(mean, variance)[1]


def observation(*, misfit: float | None = None, recentres: bool = True, **arguments: Any) -> ObservationModel:
    """Build the part ``observation`` from the arguments of any format. Only format 2 has a ``misfit``."""
    arguments.pop("num_rows", None)  # Format 3 counted them, for the masses of an update.
    if misfit is not None:
        return UncentredObservation(lack_of_fit=misfit, **arguments)
    return ObservationModel(**arguments) if recentres else UncentredObservation(**arguments)


def linearised(**arguments: Any) -> Linearised:
    """Build the part ``linearised`` from the arguments of any format. In format 2 its target was always warped."""
    return Linearised(observation(**{"is_linear": False, "is_latent": True} | arguments))


def linearised_arguments(part: Linearised) -> dict[str, Any]:
    """Undo :func:`linearised`."""
    return constructor_arguments(part.observation) | {"recentres": type(part.observation) is ObservationModel}


def _column(kind: Any, names: tuple[str, ...], *, takes_missing: bool) -> Column:
    """Its levels were names, and its dates with a time zone were read in UTC."""
    has_words = sum(name[:1].isalpha() for name in names) > len(names) / 2
    return Column(kind, tuple(map(Level.named, names)), has_words, "+0000", takes_missing)
