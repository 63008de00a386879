"""The closed list of modules that a file can name.

A part is ``{name, arguments, state}``, or ``{name, parts}`` for a container. In a state dict, ``{name, place}`` stands
for a module that the user's own program builds. Every constant that affects a prediction
is in it. A released part never changes: new behaviour gets a new name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor, nn

from .._tables import (
    BaseRateSoftmax,
    Bowl,
    Calendar,
    Clamp,
    Departures,
    Excess,
    Indicators,
    InputScaler,
    Linearised,
    Lookup,
    NoveltySoftmax,
    ObservationModel,
    OneHot,
    ProbitSoftmax,
    Radius,
    Select,
)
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
from . import version2
from .archive import RefusedError

Part = dict[str, Any]

_ACTIVATIONS: dict[str, type[nn.Module]] = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh}


class _Kind(NamedTuple):
    """A class, how to read an instance's arguments, and what to call with them if that is not the class."""

    module: type
    arguments: Callable[[Any], dict[str, Any]]
    make: Callable[..., nn.Module] | None = None


def _attributes(*names: str) -> Callable[[nn.Module], dict[str, Any]]:
    return lambda module: {name: getattr(module, name) for name in names}


def _mlp_arguments(mlp: MLPEnsemble) -> dict[str, Any]:
    names = {_activation_name(activation) for activation in mlp.activations} or {"relu"}
    if len(names) > 1:
        raise refusal("mixture of activations")
    return {
        **_attributes("in_features", "num_learners", "features_per_learner")(mlp),
        "hidden_sizes": [layer.out_features for layer in mlp.layers[:-1]],
        "activation": names.pop(),
        "batch_shape": list(mlp.batch_shape),
    }


def _activation_name(activation: nn.Module) -> str:
    names = {kind: name for name, kind in _ACTIVATIONS.items()}
    if type(activation) not in names or getattr(activation, "approximate", "none") != "none":
        raise refusal(repr(activation))
    return names[type(activation)]


def _make_mlp(activation: str, **arguments: Any) -> MLPEnsemble:
    return MLPEnsemble(activation=_look_up(_ACTIVATIONS, activation), generator=torch.Generator(), **arguments)


def _periodic_arguments(periodic: PeriodicFeatures) -> dict[str, Any]:
    *batch_shape, num_frequencies, in_features = periodic.frequency.shape
    return {"in_features": in_features, "num_frequencies": num_frequencies, "batch_shape": batch_shape}


def _mixed_arguments(mixed: MixedFeatures) -> dict[str, Any]:
    return {
        **_attributes("in_features", "embedding_size", "num_frequencies")(mixed),
        "num_levels": list(mixed.num_levels.items()),  # JSON would turn a dictionary's keys into text.
        "batch_shape": list(mixed.batch_shape),
    }


def _make_mixed(num_levels: list[tuple[int, int]], **arguments: Any) -> MixedFeatures:
    return MixedFeatures(num_levels=dict(num_levels), generator=torch.Generator(), **arguments)


def _matern_arguments(features: KernelFeatures) -> dict[str, Any]:
    return {**_attributes("in_features", "num_landmarks")(features), "num_spread": features.spread.out_features}


def _make_matern(in_features: int, num_landmarks: int, num_spread: int) -> KernelFeatures:
    spread = FourierFeatures(in_features, num_spread, generator=torch.Generator())
    return KernelFeatures(Matern(in_features), torch.zeros(num_landmarks, in_features), spread)


def _family_arguments(family: Any) -> dict[str, Any]:
    return {"num_features": family.num_inducing_points, "batch_shape": list(family.batch_shape)}


def _without_global_draws(module: type) -> Callable[..., nn.Module]:
    return lambda **arguments: module(generator=torch.Generator(), **arguments)


_observation_arguments = _attributes(
    "num_targets",
    "num_features",
    "is_linear",
    "is_latent",
    "lack_of_fit",
    "num_masses",
    "num_rows",
    "is_correlated",
    "has_spread",
    "recentres",
)
_KINDS = {
    # Feature networks.
    "calendar": _Kind(Calendar, _attributes("in_features", "dates")),
    "select": _Kind(Select, _attributes("columns", "fills")),
    "lookup": _Kind(Lookup, _attributes("columns", "num_levels")),
    "mixed": _Kind(MixedFeatures, _mixed_arguments, _make_mixed),
    "departures": _Kind(Departures, _attributes("in_features", "num_gaps", "out_features", "inner_factor", "has_ramp")),
    "linearised": _Kind(Linearised, lambda linearised: _observation_arguments(linearised.observation)),
    "novelty": _Kind(NoveltyScorer, _attributes("in_features", "num_centers")),
    "scaler": _Kind(InputScaler, _attributes("in_features", "linear_range")),
    "periodic": _Kind(PeriodicFeatures, _periodic_arguments, _without_global_draws(PeriodicFeatures)),
    "mlp": _Kind(MLPEnsemble, _mlp_arguments, _make_mlp),
    "fourier": _Kind(
        FourierFeatures,
        lambda fourier: {"in_features": fourier.in_features, "num_features": fourier.out_features},
        _without_global_draws(FourierFeatures),
    ),
    "matern": _Kind(KernelFeatures, _matern_arguments, _make_matern),
    "remoteness": _Kind(Remoteness, _attributes("in_features")),
    "log_noise": _Kind(WithLogNoise, _attributes("in_features")),
    "one_hot": _Kind(OneHot, _attributes("columns", "lowest", "num_levels")),
    "bowl": _Kind(Bowl, _attributes("in_features")),
    "radius": _Kind(Radius, _attributes("scale")),
    "scale": _Kind(Scale, _attributes()),
    "softmax": _Kind(nn.Softmax, _attributes("dim")),
    "clamp": _Kind(Clamp, _attributes("in_features")),
    "excess": _Kind(Excess, _attributes("in_features")),
    "affine": _Kind(Affine, _attributes("in_features", "out_features")),
    "indicators": _Kind(Indicators, _attributes("columns", "codes")),
    # Families of q.
    "cholesky": _Kind(
        CholeskyVariationalDistribution,
        _family_arguments,
        lambda num_features, batch_shape: CholeskyVariationalDistribution(num_features, torch.Size(batch_shape)),
    ),
    "low_rank": _Kind(
        LowRankVariationalDistribution,
        lambda family: {**_family_arguments(family), "rank": family.covar_factor.size(-1)},
    ),
    "blocks": _Kind(
        BlockVariationalDistribution,
        lambda family: {
            "blocks": family.blocks,
            "batch_shape": list(family.batch_shape),
            "rank": family.covar_factor.size(-1),
        },
    ),
    # From the latent function to the target.
    "observation": _Kind(ObservationModel, _observation_arguments),
    "base_rate_softmax": _Kind(BaseRateSoftmax, _attributes("num_classes")),
    "calibrated_softmax": _Kind(NoveltySoftmax, _attributes("num_classes", "onset", "doubt")),
    "probit_softmax": _Kind(ProbitSoftmax, _attributes("num_classes", "slope")),
}
_NAMES = {kind.module: name for name, kind in _KINDS.items()}
_CONTAINERS: dict[str, Callable[[list[nn.Module]], nn.Module]] = {
    "chain": lambda modules: nn.Sequential(*modules),
    "concat": Concatenated,
}
# How the names start of the tensors of which only the lower triangle counts, and is stored.
_TRIANGULAR = ("chol_variational_covar", "block_root_")


def pack(module: nn.Module, *, with_state: bool = True, given: Sequence[nn.Module] = ()) -> Part:
    """Describe a module. Without its state, the description is plain JSON. Of the ``given`` ones it has the places."""
    if module in given:
        return {"name": "given", "place": given.index(module)}
    # A subclass may compute anything, so only the classes themselves count.
    if type(module) is nn.Sequential:
        return {"name": "chain", "parts": [pack(each, with_state=with_state, given=given) for each in module]}
    if type(module) is Concatenated:
        return {"name": "concat", "parts": [pack(each, with_state=with_state, given=given) for each in module.parts]}
    if type(module) not in _NAMES:
        raise refusal(type(module).__name__)
    name = _NAMES[type(module)]
    part: Part = {"name": name, "arguments": _KINDS[name].arguments(module)}
    if with_state:
        part["state"] = {key: _compact(key, value) for key, value in module.state_dict().items()}
    return part


def unpack(
    part: Part, *, with_state: bool = True, given: Sequence[nn.Module] = (), dtype: torch.dtype = torch.float64
) -> nn.Module:
    """Build the module that :func:`pack` described. It draws from no global generator."""
    if part["name"] == "given":
        return given[part["place"]]
    if part["name"] in _CONTAINERS:
        return _CONTAINERS[part["name"]](
            [unpack(each, with_state=with_state, given=given, dtype=dtype) for each in part["parts"]]
        )
    kind = _look_up(_KINDS, part["name"])
    module = (kind.make or kind.module)(**version2.arguments(part["name"], part["arguments"])).to(dtype)
    if with_state:
        state = dict(part["state"])
        for key in [key for key in state if key.startswith(_TRIANGULAR)]:
            square = torch.zeros_like(module.get_parameter(key))
            square[..., _lower_triangle(square)] = state[key].to(square)
            state[key] = square
        module.load_state_dict(
            {key: state[key] for key in module.state_dict()} | state
        )  # GPyTorch lets a bound be absent.
    return module


def refusal(what: str) -> TypeError:
    """Return the error for something that no part describes."""
    return TypeError(f"A file cannot hold the {what} in this model. Use state_dict or pickle instead.")


def _look_up(table: dict[str, Any], name: str) -> Any:
    if name not in table:
        raise RefusedError(f"The saved model has a part {name!r}, which this gpytorch_dekl lacks. Upgrade the package.")
    return table[name]


def _compact(key: str, value: Tensor) -> Tensor:
    """Return the least that restores the value exactly. The learners train in float32, so theirs fit in that."""
    value = value.cpu()
    value = value[..., _lower_triangle(value)] if key.startswith(_TRIANGULAR) else value
    is_float32 = value.is_floating_point() and torch.equal(value.float().to(value.dtype), value)
    return value.float() if is_float32 else value


def _lower_triangle(square: Tensor) -> Tensor:
    return square.new_ones(square.shape[-2:], dtype=torch.bool).tril()
