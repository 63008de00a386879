"""The reader of the refined states of format 2, which had no description. It is frozen."""

import re

from torch import Tensor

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


def is_refined(state: dict[str, Tensor], prefix: str) -> bool:
    """Whether a refined network of this format stands under a prefix."""
    return f"{prefix}linear.1.weight" in state or f"{prefix}linear.1.center" in state


def rename(state: dict[str, Tensor], prefix: str) -> None:
    """Give the tensors of the network under a prefix the names of format 3."""
    for name in [name.removeprefix(prefix) for name in state if name.startswith(prefix)]:
        if old := next((old for old in _NAMES if re.match(old, name)), None):
            state[prefix + re.sub(f"^{old}", _NAMES[old], name)] = state.pop(prefix + name)
