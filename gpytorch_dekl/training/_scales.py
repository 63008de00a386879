"""A warning for data that is far from standardised."""

from torch import Tensor, nn

from .._data.rows import Rows
from .._data.source import Source
from .._utils.memory import CHUNK_ROWS
from .._utils.warning import warn
from ..learners import MixedFeatures
from ..models import is_stock
from ._objective import Objective

# Root mean squares between these train at the usual rates. Below, the targets sink under GPyTorch's noise floor.
_SMALLEST, _LARGEST = 0.01, 30.0
# Values from 0 to 255, in at least as many columns as an 8-by-8 image has, pass for pixels.
_BRIGHTEST, _FEWEST_PIXELS = 255, 64


def warn_of_scale(objective: Objective, source: Source) -> None:
    """Warn once, for whichever of the inputs and the targets the model has no units."""
    faults, rows = [], source.sample(CHUNK_ROWS)
    units = objective.model.covar_module.units if is_stock(objective.model) else None
    if (units is None or units.x_center is None) and (x := _numeric_columns(objective.model, rows)) is not None:
        sizes = _sizes(x)
        if not _SMALLEST <= sizes.max() <= _LARGEST and sizes.max() > 0:
            faults.append(f"column {int(sizes.argmax())} of x has a typical size of {sizes.max():.3g}")
    if (units is None or (units.y_scale == 1).all()) and objective.response.is_real:
        sizes = _sizes(rows.y.unsqueeze(-1) if rows.row_dim == -1 else rows.y)
        if extreme := [size for size in sizes if size > _LARGEST or 0 < size < _SMALLEST]:
            faults.append(f"y has a typical size of {extreme[0]:.3g}")
    if faults:
        warn(
            f"The data is far from standardised: {', and '.join(faults)}. The model may learn little. "
            "Subtract each column's mean and divide by its standard deviation, or fit a new DEKL with no epochs."
        )


def _numeric_columns(model: nn.Module, rows: Rows) -> Tensor | None:
    """Return x with any codes set to zero, or ``None`` if it is not a table of measurements."""
    x = rows.x
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    if x.size(-1) >= _FEWEST_PIXELS and x.min() >= 0 and x.max() <= _BRIGHTEST:
        return None
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag | MixedFeatures) for module in model.modules()):
        return x * (x.frac().abs() > 0).flatten(0, -2).any(0)
    return x


def _sizes(columns: Tensor) -> Tensor:
    return columns.detach().double().flatten(0, -2).square().nanmean(0).nan_to_num().sqrt().cpu()
