"""The reader of the states of ``cross_fit`` and ``fit_prior`` in format 3, which had no structure. It is frozen.

Their keys are the nesting of chains and concatenations, and each other module is known by the names of its tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..learners import Affine, Concatenated, FourierFeatures, Remoteness, Scale
from ..likelihoods import WithLogNoise
from .states import take


def network(state: dict[str, Tensor], given: Sequence[nn.Module], dtype: torch.dtype) -> nn.Module:
    """Return the network of this state. ``given`` has the members in order, and then any map to their columns."""
    unused = list(given)

    def read(state: dict[str, Tensor]) -> nn.Module:
        if state.keys() == unused[0].state_dict().keys():
            module = unused.pop(0) if len(unused) > 1 else unused[0]  # The columns may be read twice.
        elif "noise.weight" in state:
            with_noise = WithLogNoise(state["noise.weight"].size(-1)).to(dtype)
            with_noise.load_state_dict(take(state, "noise."))
            return nn.Sequential(read(take(state, "network.")), with_noise)
        elif parts := take(state, "parts."):
            return Concatenated(read_each(parts))
        elif state and all(name.split(".")[0].isdigit() for name in state):
            return nn.Sequential(*read_each(state))
        else:
            module = _fixed_part(state).to(dtype)
        module.load_state_dict(state)
        return module

    def read_each(state: dict[str, Tensor]) -> list[nn.Module]:
        count = 1 + max(int(name.split(".")[0]) for name in state)
        return [read(take(state, f"{index}.")) for index in range(count)]

    return read(state)


def _fixed_part(state: dict[str, Tensor]) -> nn.Module:
    match sorted(state):
        case ["bias", "weight"]:
            return Affine(*state["weight"].shape)
        case ["amplitude", "frequency"]:
            count, width = state["frequency"].shape
            return FourierFeatures(width, 2 * count, generator=torch.Generator())
        case ["rate", "reach"]:
            return Remoteness(len(state["rate"]))
        case ["factor"]:
            return Scale()
    raise ValueError(f"The state is that of other networks than this model's. It differs in {sorted(state)[:3]}.")
