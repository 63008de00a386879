"""The readers of the refined states of formats 2 and 3. They are frozen."""

import re
from typing import Any

from torch import Tensor, nn

from .._files import as_bytes, from_bytes
from ..learners import StackedLinear

# How the names of a refined network's tensors began, and how they begin in format 3. The first match counts.
_NAMES = {
    r"linear\.0\.(blend|signs)$": r"tangent.\1",
    r"linear\.0\.(function\.(function\.)?linear_model\.)?kernel\.": "trained.model.covar_module.",
    r"linear\.0\.function\.(function\.)?linear_model\.": "trained.model.",
    r"linear\.0\.function\.(function\.)?": "trained.",
    r"linear\.1\.weight$": "projection",
    r"linear\.[12]\.(center|scale)$": r"linear_units.\1",
    r"fourier\.0\.(center|scale)$": r"input_units.\1",
    r"fourier\.[01]\.(frequency|amplitude)$": r"fourier.\1",
}


def is_version2(state: dict[str, Tensor], prefix: str) -> bool:
    """Whether a refined network of format 2 stands under a prefix."""
    return f"{prefix}linear.1.weight" in state or f"{prefix}linear.1.center" in state


def from_version2(state: dict[str, Tensor], prefix: str, description: dict[str, Any]) -> None:
    """Turn the network under a prefix into one of format 3. Format 2 took its description for granted."""
    for name in [name.removeprefix(prefix) for name in state if name.startswith(prefix)]:
        if old := next((old for old in _NAMES if re.match(old, name)), None):
            state[prefix + re.sub(f"^{old}", _NAMES[old], name)] = state.pop(prefix + name)
    state[f"{prefix}description"] = as_bytes(description | {"layers": []})


def from_version3(state: dict[str, Tensor], prefix: str) -> None:
    """Turn the network under a prefix into one of format 4, if it has the Fourier block of format 3."""
    if f"{prefix}fourier.frequency" in state:
        count, width = state[f"{prefix}fourier.frequency"].shape
        for name in ("frequency", "amplitude"):
            state[f"{prefix}kernel_block.{name}"] = state.pop(f"{prefix}fourier.{name}")
        block = {"name": "fourier", "arguments": {"in_features": width, "num_features": 2 * count}}
        description = from_bytes(state[f"{prefix}description"]) | {"format": "refined 4", "kernel_block": block}
        state[f"{prefix}description"] = as_bytes(description)


def reads_output(layer: nn.Module) -> bool:
    """Format 3 did not say which layers' tangents read their outputs. It was all but the linear ones."""
    is_convolution = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == 1
    return not (is_convolution or isinstance(layer, nn.Linear | StackedLinear))
