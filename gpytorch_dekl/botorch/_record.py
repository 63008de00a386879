"""What a fitted surrogate remembers of its outcomes, to judge the next ones by."""

import torch
from torch import Tensor, nn

from .._utils.scales import are_close, extremes
from ._legacy import migrate_record

_FIELDS = ("center", "scale", "nugget", "is_flat", "valid_range")


class OutcomeRecord(nn.Module):
    """Averages over the rows of the fit, each ``(m,)``. They are buffers, so they move and are saved with a surrogate.

    Later rows do not update them: the change in a mean would give away the row that made it.

    Attributes:
        center: The outcomes' means.
        scale: Their deviations. That of a flat outcome is a guess.
        nugget: The variance that the features cannot follow, to add to a noise that the user gives.
        is_flat: Whether all of an outcome's values so far are equal.
        valid_range: The ends ``(2, m)`` beyond which an untransformed outcome is a failure, if the user gave any.
    """

    center: Tensor
    scale: Tensor
    nugget: Tensor
    is_flat: Tensor
    valid_range: Tensor | None

    def __init__(
        self, center: Tensor, scale: Tensor, nugget: Tensor, is_flat: Tensor, valid_range: Tensor | None = None
    ) -> None:
        super().__init__()
        for name, value in zip(_FIELDS, (center, scale, nugget, is_flat, valid_range), strict=True):
            self.register_buffer(name, value)

    @classmethod
    def from_state(cls, state: dict[str, Tensor], prefix: str) -> "OutcomeRecord | None":
        """Return a copy of the one in a state dict, if it has one. One of format 2 is first rewritten in place."""
        migrate_record(state, prefix)
        if f"{prefix}center" not in state:
            return None
        return cls(*(state[prefix + name].detach().clone() for name in _FIELDS if prefix + name in state))

    @property
    def usual_range(self) -> Tensor:
        """The ends ``(2, m)`` of a uniform distribution with the outcomes' moments."""
        half_width = 3**0.5 * self.scale.masked_fill(self.is_flat, 0)
        return torch.stack([self.center - half_width, self.center + half_width])

    def after(self, y: Tensor) -> "OutcomeRecord":
        """Return the record after outcomes ``(n, m)``. The first that differs from a flat start sets the scale."""
        low, high = extremes(torch.cat([self.center[None], y]))
        is_flat = self.is_flat & are_close(low, high)
        step = (high - low).log2().round().exp2()  # Rounded, or it would be that row's outcome.
        scale = torch.where(self.is_flat & ~is_flat, step, self.scale)
        nugget = self.nugget * (scale / self.scale).square()
        return OutcomeRecord(self.center, scale, nugget, is_flat, self.valid_range)
