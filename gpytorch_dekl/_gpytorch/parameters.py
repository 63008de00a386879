"""The trainable parameters of a kernel or a likelihood, as one vector that a search can move."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor, nn


class FreeParameters:
    """A view of the parameters that need a gradient. Frozen ones stay as they are, and constraints go on holding.

    A parameter with a lower bound stands as the logarithm of its distance from that. Under GPyTorch's softplus, a large
    one would move only by differences.

    Attributes:
        entries: In the order of the vector, each parameter's own name, the parameter, and its lower bound's constraint.
        margins: By name, how far some of them stay above their lower bounds.
    """

    def __init__(self, module: nn.Module) -> None:
        self.entries: list[tuple[str, Tensor, GreaterThan | None]] = []
        self.margins: dict[str, Tensor] = {}
        self._owners: list[nn.Module] = []
        for owner in module.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                if parameter.requires_grad:
                    constraint = getattr(owner, f"{name}_constraint", None)
                    self.entries.append((name, parameter, constraint if isinstance(constraint, GreaterThan) else None))
                    self._owners.append(owner)

    def read(self, like: Tensor) -> Tensor:
        """Return the present values, on the device and in the dtype of ``like``."""
        parts = [like.new_empty(0)]
        for _, parameter, floor in self.entries:
            value = parameter.detach().to(like)
            if floor is not None:
                value = (floor.transform(value) - floor.lower_bound).clamp_min(torch.finfo(like.dtype).tiny).log()
            parts.append(value.flatten())
        return torch.cat(parts)

    def mask(self, chosen: Collection[Tensor], like: Tensor) -> Tensor:
        """Return a vector that is 1 at these parameters, and 0 elsewhere."""
        chosen = set(chosen)
        parts = [like.new_full((parameter.numel(),), parameter in chosen) for _, parameter, _ in self.entries]
        return torch.cat([like.new_empty(0), *parts])

    @torch.no_grad()
    def write(self, vector: Tensor) -> None:
        """Give the module these values."""
        for (_, parameter, _), raw in zip(self.entries, self._raw(vector), strict=True):
            parameter.copy_(raw)

    @contextmanager
    def replaced_by(self, vector: Tensor) -> Iterator[None]:
        """Meanwhile the module computes with these values, and passes gradients back to them."""
        self._assign(self._raw(vector))
        try:
            yield
        finally:
            self._assign([parameter for _, parameter, _ in self.entries])

    def _raw(self, vector: Tensor) -> list[Tensor]:
        values = []
        for name, parameter, floor in self.entries:
            value, vector = vector[: parameter.numel()].view_as(parameter), vector[parameter.numel() :]
            if floor is not None:
                # On the bound itself, the raw value would be infinite.
                least = floor.lower_bound + 1e-6 * floor.lower_bound.abs() + self.margins.get(name, 0)
                value = floor.inverse_transform(least + value.exp())
            values.append(value)
        return values

    def _assign(self, values: list[Tensor]) -> None:
        for owner, (name, _, _), value in zip(self._owners, self.entries, values, strict=True):
            owner._parameters[name] = value  # type: ignore[assignment]
