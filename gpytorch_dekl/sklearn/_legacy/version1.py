"""The reader of format version 1. It is frozen: that release's constants are written out here.

Such a file holds a state dict and no description. Everything but these constants follows from its keys and shapes.
"""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from ..._files import parts
from ..._files.states import take
from ..._weights import FullRank
from ...likelihoods import NoiseCurve, PowerNoise
from .._targets.observation import ObservationModel
from .links import ProbitSoftmax

State = dict[str, Tensor]

_LINEAR_RANGE, _ACTIVATION, _RADIUS_SCALE, _PROBIT_SLOPE = 3.0, "silu", 2.0, math.pi / 8
_MEMBERS, _FOURIER = (f"network.parts.{index}.kernel.feature_network." for index in range(2))


def is_network(state: State) -> bool:
    """Whether this is the state of a feature network of that release."""
    return "scaler.median" in state and f"{_MEMBERS}0.frequency" in state


def in_features(state: State) -> int:
    """Return the number of columns, from the state of a feature network."""
    return len(state["scaler.median"])


def network(state: State) -> parts.Part:
    """Describe the feature network of a regressor, a classifier or a surrogate. Only a surrogate's has a radius."""
    width = in_features(state)
    scaler = _part("scaler", take(state, "scaler."), in_features=width, linear_range=_LINEAR_RANGE)
    blocks = [_members(take(state, _MEMBERS), width)]
    if with_radius := take(state, f"{_FOURIER}network."):
        blocks += [_fourier(with_radius), _part("radius", {}, scale=_RADIUS_SCALE)]
    elif fourier := take(state, _FOURIER):
        blocks.append(_fourier(fourier))
    steps = [scaler, {"name": "concat", "parts": blocks}, _part("scale", {"factor": state["scale"]})]
    return {"name": "chain", "parts": steps}


def estimator(content: dict[str, Any]) -> tuple[parts.Part, FullRank, Tensor | None, nn.Module]:
    """Return an estimator's described network, its weights ``(T, F)``, its constant mean ``(T,)`` and its noise."""
    state, num_outputs = content["state"], content["num_outputs"]
    q = take(state, "model.variational_strategy._variational_distribution.")
    mean = q["variational_mean"].view(num_outputs, -1)
    weights = FullRank(mean, q["chol_variational_covar"].view(*mean.shape, -1).tril())
    features = network(take(state, "model.covar_module.feature_network."))
    if content["kind"] == "DEKLClassifier":
        return features, weights, None, ProbitSoftmax(num_outputs, _PROBIT_SLOPE)

    on_members = state["noise.weight"]  # Their features come first.
    curve = NoiseCurve(*state["noise.curve"].unbind(-1)).times(state["noise.y_scale"].square())
    observation = ObservationModel(*mean.shape)
    observation.noise = PowerNoise.of(pad(on_members, (0, mean.size(-1) - on_members.size(-1))), curve)
    return features, weights, state["model.mean_module.raw_constant"].view(num_outputs), observation


def _members(state: State, width: int) -> parts.Part:
    periodic, mlp = take(state, "0."), take(state, "1.")
    num_members, num_frequencies, _ = periodic["frequency"].shape
    *hidden, last = (mlp[f"layers.{index}.bias"] for index in range(len(mlp) // 2))
    sizes = {
        "in_features": width * (1 + num_frequencies),
        "hidden_sizes": [bias.size(-1) for bias in hidden],
        "num_learners": last.size(1),
        "features_per_learner": last.size(2),
    }
    steps = [
        _part("periodic", periodic, in_features=width, num_frequencies=num_frequencies, batch_shape=[num_members]),
        _part("mlp", mlp, **sizes, activation=_ACTIVATION, batch_shape=[num_members]),
    ]
    return {"name": "chain", "parts": steps}


def _fourier(state: State) -> parts.Part:
    num_frequencies, width = state["frequency"].shape
    return _part("fourier", state, in_features=width, num_features=2 * num_frequencies)


def _part(name: str, state: State, **arguments: Any) -> parts.Part:
    return {"name": name, "arguments": arguments, "state": state}
