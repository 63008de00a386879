"""Modules as plain data, from a closed list that the caller chooses.

A part is ``{name, arguments, state}``, or ``{name, parts}`` for a container. In a state dict, ``{name, place}`` stands
for a module that the user's own program builds. Every constant that affects a prediction is in it. A released part
never changes: new behaviour gets a new name.

``PLUGIN_KINDS`` lists the plugin's own parts. An adapter hands :func:`pack` and :func:`unpack` a longer list.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor, nn

from ..learners import (
    Affine,
    Concatenated,
    FourierFeatures,
    MixedFeatures,
    MLPEnsemble,
    NoveltyScorer,
    PeriodicFeatures,
    Remoteness,
    Scale,
)
from ..likelihoods import WithLogNoise
from ..models import KernelFeatures, Matern
from ..variational import BlockVariationalDistribution, LowRankVariationalDistribution
from .archive import RefusedError

Part = dict[str, Any]

_ACTIVATIONS: dict[str, type[nn.Module]] = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh}
# How the names start of the tensors of which only the lower triangle counts, and is stored.
_TRIANGULAR = ("chol_variational_covar", "block_root_")
# Draws the random starts that a saved state then overwrites, so that loading leaves the global generator alone.
_SCRATCH = torch.Generator()


def constructor_arguments(module: nn.Module) -> dict[str, Any]:
    """Return each parameter of a module's constructor, with the value of the attribute of that name."""
    return {name: getattr(module, name) for name in inspect.signature(type(module)).parameters}


class Kind(NamedTuple):
    """A class, how to read an instance's arguments, and what to call with them if that is not the class."""

    module: type
    arguments: Callable[[Any], dict[str, Any]] = constructor_arguments
    make: Callable[..., nn.Module] | None = None


Kinds = Mapping[str, Kind]


def _mlp_arguments(mlp: MLPEnsemble) -> dict[str, Any]:
    names = {_activation_name(activation) for activation in mlp.activations} or {"relu"}
    if len(names) > 1:
        raise refusal("mixture of activations")
    return {
        "in_features": mlp.in_features,
        "num_learners": mlp.num_learners,
        "features_per_learner": mlp.features_per_learner,
        "hidden_sizes": [layer.out_features for layer in mlp.layers[:-1]],
        "activation": names.pop(),
        "batch_shape": list(mlp.batch_shape),
    }


def _activation_name(activation: nn.Module) -> str:
    for name, kind in _ACTIVATIONS.items():
        if type(activation) is kind and getattr(activation, "approximate", "none") == "none":
            return name
    raise refusal(repr(activation))


def _make_mlp(activation: str, **arguments: Any) -> MLPEnsemble:
    return MLPEnsemble(activation=_look_up(_ACTIVATIONS, activation), generator=_SCRATCH, **arguments)


def _periodic_arguments(periodic: PeriodicFeatures) -> dict[str, Any]:
    *batch_shape, num_frequencies, in_features = periodic.frequency.shape
    return {"in_features": in_features, "num_frequencies": num_frequencies, "batch_shape": batch_shape}


def _mixed_arguments(mixed: MixedFeatures) -> dict[str, Any]:
    return {
        "in_features": mixed.in_features,
        "embedding_size": mixed.embedding_size,
        "num_frequencies": mixed.num_frequencies,
        "num_levels": list(mixed.num_levels.items()),  # JSON would turn a dictionary's keys into text.
        "batch_shape": list(mixed.batch_shape),
    }


def _fourier_arguments(fourier: FourierFeatures) -> dict[str, Any]:
    return {"in_features": fourier.in_features, "num_features": fourier.out_features}


def _matern_arguments(features: KernelFeatures) -> dict[str, Any]:
    return {
        "in_features": features.in_features,
        "num_landmarks": features.num_landmarks,
        "num_spread": features.spread.out_features,
    }


def _make_matern(in_features: int, num_landmarks: int, num_spread: int) -> KernelFeatures:
    spread = FourierFeatures(in_features, num_spread, generator=_SCRATCH)
    return KernelFeatures(Matern(in_features), torch.zeros(num_landmarks, in_features), spread)


def _cholesky_arguments(family: Any) -> dict[str, Any]:
    return {"num_features": family.num_inducing_points, "batch_shape": list(family.batch_shape)}


def _make_cholesky(num_features: int, batch_shape: list[int]) -> nn.Module:
    return CholeskyVariationalDistribution(num_features, torch.Size(batch_shape))


def _low_rank_arguments(family: Any) -> dict[str, Any]:
    return {**_cholesky_arguments(family), "rank": family.covar_factor.size(-1)}


def _blocks_arguments(family: Any) -> dict[str, Any]:
    return {"blocks": family.blocks, "batch_shape": list(family.batch_shape), "rank": family.covar_factor.size(-1)}


PLUGIN_KINDS = {
    # Feature networks.
    "mlp": Kind(MLPEnsemble, _mlp_arguments, _make_mlp),
    "mixed": Kind(MixedFeatures, _mixed_arguments, partial(MixedFeatures, generator=_SCRATCH)),
    "periodic": Kind(PeriodicFeatures, _periodic_arguments, partial(PeriodicFeatures, generator=_SCRATCH)),
    "fourier": Kind(FourierFeatures, _fourier_arguments, partial(FourierFeatures, generator=_SCRATCH)),
    "matern": Kind(KernelFeatures, _matern_arguments, _make_matern),
    "novelty": Kind(NoveltyScorer),
    "remoteness": Kind(Remoteness),
    "log_noise": Kind(WithLogNoise),
    "affine": Kind(Affine),
    "scale": Kind(Scale, lambda _: {}),  # Its factor is in its state.
    "softmax": Kind(nn.Softmax),
    # Families of q.
    "cholesky": Kind(CholeskyVariationalDistribution, _cholesky_arguments, _make_cholesky),
    "low_rank": Kind(LowRankVariationalDistribution, _low_rank_arguments),
    "blocks": Kind(BlockVariationalDistribution, _blocks_arguments),
}


def pack(
    module: nn.Module, *, with_state: bool = True, given: Sequence[nn.Module] = (), kinds: Kinds = PLUGIN_KINDS
) -> Part:
    """Describe a module. Without its state, the description is plain JSON. Of the ``given`` ones it has the indices."""

    def describe(module: nn.Module) -> Part:
        if module in given:
            return {"name": "given", "place": given.index(module)}
        # A subclass may compute anything, so only the classes themselves count.
        if type(module) is nn.Sequential:
            return {"name": "chain", "parts": list(map(describe, module))}
        if type(module) is Concatenated:
            return {"name": "concat", "parts": list(map(describe, module.parts))}
        for name, kind in kinds.items():
            if type(module) is kind.module:
                part: Part = {"name": name, "arguments": kind.arguments(module)}
                if with_state:
                    part["state"] = {key: _compact(key, value) for key, value in module.state_dict().items()}
                return part
        raise refusal(type(module).__name__)

    return describe(module)


def unpack(
    part: Part,
    *,
    with_state: bool = True,
    given: Sequence[nn.Module] = (),
    dtype: torch.dtype = torch.float64,
    kinds: Kinds = PLUGIN_KINDS,
) -> nn.Module:
    """Build the module that :func:`pack` described. It draws from no global generator."""

    def build(part: Part) -> nn.Module:
        match part["name"]:
            case "given":
                return given[part["place"]]
            case "chain":
                return nn.Sequential(*map(build, part["parts"]))
            case "concat":
                return Concatenated(map(build, part["parts"]))
        kind = _look_up(kinds, part["name"])
        module = (kind.make or kind.module)(**part["arguments"]).to(dtype)
        if with_state:
            _load_state(module, dict(part["state"]))
        return module

    return build(part)


def refusal(what: str) -> TypeError:
    """Return the error for something that no part describes."""
    return TypeError(f"A file cannot hold the {what} in this model. Use state_dict or pickle instead.")


def _look_up(table: Mapping[str, Any], name: str) -> Any:
    if name not in table:
        raise RefusedError(f"The saved model has a part {name!r}, which this gpytorch_dekl lacks. Upgrade the package.")
    return table[name]


def _compact(key: str, value: Tensor) -> Tensor:
    """Return the least that restores the value exactly. The learners train in float32, so theirs fit in that."""
    value = value.cpu()
    value = value[..., _lower_triangle(value)] if key.startswith(_TRIANGULAR) else value
    is_float32 = value.is_floating_point() and torch.equal(value.float().to(value.dtype), value)
    return value.float() if is_float32 else value


def _load_state(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Undo :func:`_compact`, and require every tensor: GPyTorch would let a constraint's bound be absent."""
    for key, own in module.state_dict().items():
        saved = state[key]
        if key.startswith(_TRIANGULAR):
            state[key] = torch.zeros_like(own)
            state[key][..., _lower_triangle(own)] = saved.to(own)
    module.load_state_dict(state)


def _lower_triangle(square: Tensor) -> Tensor:
    return square.new_ones(square.shape[-2:], dtype=torch.bool).tril()
