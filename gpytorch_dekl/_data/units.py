"""The units of a model's inputs and targets."""

from typing import Any

from torch import Tensor, nn

from .._utils.checks import check_width
from .standardization import standardize


class Units(nn.Module):
    """What stands between the data's own units and those in which a model's parameters train.

    The network sees ``(x - x_center) / x_scale``, and the latent function is ``y_center + y_scale·f``.

    Attributes:
        x_center: With ``x_scale``: ``(..., 1, D)``, or ``None`` if the network takes x as it is.
        x_limit: The largest size of each standardised column, or ``None`` if no column has one.
        y_center: With ``y_scale``: ``(..., T)``, for each of the T outputs.
        mean_scale: ``y_scale`` if the mean function works in the network's units, or ``None`` if in the data's.
    """

    x_center: Tensor | None
    x_scale: Tensor | None
    x_limit: Tensor | None
    y_center: Tensor
    y_scale: Tensor
    mean_scale: Tensor | None

    def __init__(self, **values: Tensor | None) -> None:
        super().__init__()
        for name in ("x_center", "x_scale", "x_limit", "y_center", "y_scale", "mean_scale"):
            self.register_buffer(name, values.get(name))

    def forward(self, x: Any) -> Any:
        """Return x as the network sees it."""
        if self.x_center is None or self.x_scale is None:
            return x
        check_width(x, self.x_center.size(-1))
        return standardize(x, self.x_center, self.x_scale, self.x_limit)
