"""An ensemble whose learners live in several processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._utils import collectives
from .._utils.checksums import fingerprint
from .._utils.collectives import Group
from .._utils.random import seeded, share_random_state
from .._utils.warning import warn
from ._ensemble import Ensemble
from ._exchanges import GatherFeatures, SumGradients, require_close
from ._mlp import MLPEnsemble

State = dict[str, Any]

_OTHER_ROWS = (
    "The ranks disagree on x. A ShardedEnsemble needs the same rows in the same order on every rank, so use no "
    "DistributedSampler, and seed any shuffle alike."
)
_OTHER_LOSS = (
    "The ranks disagree on the loss. Give them the same targets, random state and optimiser, and the same weights "
    "outside the ShardedEnsemble."
)


class ShardedEnsemble(nn.Module):
    """The learners of all ranks as one feature network. Only features cross between ranks.

    Every rank builds the same model round it, calls it on the same rows, and gets all the features, in rank order.
    Gradients equal one process's, also those to a trunk in front of it. Building it, calling it and ``state_dict()``
    are collective: every rank must take part. The state dict is that of one unsharded ensemble.

    Building it gives every rank the first one's random state, so that what is built or sampled next is the same on all.

    Args:
        local_ensemble: This rank's :class:`~gpytorch_dekl.MLPEnsemble` or :class:`~gpytorch_dekl.Ensemble`. Ranks may
            hold different numbers of learners. Seed each rank differently before you build it.
        group: The ranks. The default is all.
        check_inputs: Whether each pass confirms that the ranks have the same rows and the same loss. That sends 24
            bytes each way, and waits for the device. On tensors, :func:`~gpytorch_dekl.fit` compares the ranks once an
            epoch instead.

    Attributes:
        num_learners: The number of learners on all ranks.
        out_features: F.

    Shape:
        - Input: ``(..., N, D)``.
        - Output: ``(..., N, F)``, where F counts the features of all ranks.
    """

    def __init__(
        self, local_ensemble: MLPEnsemble | Ensemble, *, group: Group = None, check_inputs: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(local_ensemble, MLPEnsemble | Ensemble):
            raise TypeError(
                f"local_ensemble must be an MLPEnsemble or an Ensemble, got {type(local_ensemble).__name__}."
            )
        if isinstance(local_ensemble, MLPEnsemble) and list(local_ensemble.activations.parameters()):
            raise ValueError("The learners share their activation's parameters, so they cannot be split. Use Ensemble.")
        held = [parameter for each in getattr(local_ensemble, "learners", ()) for parameter in each.parameters()]
        if len(set(held)) < len(held):
            raise ValueError(
                "The learners share parameters, which each rank would train apart. Put those layers in front of it."
            )
        if not dist.is_initialized():
            raise RuntimeError("ShardedEnsemble needs torch.distributed.init_process_group(). Launch with torchrun.")
        collectives.check_group(group)
        self.local, self.check_inputs = local_ensemble, check_inputs
        self._group = _Handle(dist.group.WORLD if group is None else group)
        self.batch_shape = getattr(local_ensemble, "batch_shape", torch.Size())
        layers = [layer.in_features for layer in getattr(local_ensemble, "layers", ())]
        width = local_ensemble.features_per_learner
        collectives.require_same(self.group, layers=layers, features_per_learner=width, batch_shape=self.batch_shape)

        counts = collectives.gather(local_ensemble.num_learners, self.group)
        self._widths, self._first = [count * width for count in counts], sum(counts[: collectives.rank(self.group)])
        self.num_learners, self.out_features = sum(counts), sum(self._widths)
        weights = collectives.gather(fingerprint(*local_ensemble.parameters()), self.group)
        if list(local_ensemble.parameters()) and len(set(weights)) < len(weights):
            warn("Two ranks hold identical learners. Seed each rank differently to build them.")
        share_random_state(next(local_ensemble.parameters(), torch.empty(0)).device, self.group)
        self._register_state_dict_hook(_save_whole)
        self._register_load_state_dict_pre_hook(_load_own_part, with_module=True)

    @property
    def group(self) -> Group:
        """The process group."""
        return self._group.value

    def forward(self, x: Tensor) -> Tensor:
        """Run this rank's learners, and gather the others' features."""
        if self.check_inputs:
            require_close(x, self.group, _OTHER_ROWS)
        # The ranks' random streams stay in step, however many dropout masks each one's learners draw.
        with seeded(int(torch.randint(2**62, (), device="cpu")) + self._first, x.device):
            features = self.local(SumGradients.apply(x, self.group) if x.requires_grad else x)
        features = GatherFeatures.apply(features, self._widths, self.group)
        if self.check_inputs and features.requires_grad:
            features.register_hook(lambda gradient: require_close(gradient, self.group, _OTHER_LOSS))
        return features

    def _join(self, own: State) -> State:
        """Turn values under the local ensemble's names into those of the whole ensemble."""
        own = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in own.items()}
        if isinstance(self.local, Ensemble):
            renamed = {_renumber(name, self._first): value for name, value in own.items()}
            return {name: value for part in collectives.gather(renamed, self.group) for name, value in part.items()}
        parts = collectives.gather(own, self.group)
        return {
            name: torch.cat([part[name] for part in parts], len(self.batch_shape)) if _has_learners(value) else value
            for name, value in own.items()
        }

    def _split(self, whole: State) -> State:
        """Undo :meth:`_join`, with no exchange."""
        count, dim = self.local.num_learners, len(self.batch_shape)
        if isinstance(self.local, Ensemble):
            sizes = {max(map(_number, whole), default=0) + 1, self.num_learners}
        else:
            sizes = {value.size(dim) for value in whole.values() if _has_learners(value)}
        if max(sizes, default=0) > self.num_learners or (
            isinstance(self.local, MLPEnsemble) and sizes - {self.num_learners}
        ):
            raise ValueError(f"The saved state has {max(sizes)} learners, but the ranks hold {self.num_learners}.")
        if isinstance(self.local, Ensemble):
            own = (name for name in whole if 0 <= _number(name) - self._first < count)
            return {_renumber(name, -self._first): whole[name] for name in own}
        return {
            name: value.narrow(dim, self._first, count).clone() if _has_learners(value) else value
            for name, value in whole.items()
        }


def sharded_ensembles(module: nn.Module) -> dict[str, ShardedEnsemble]:
    """Return the sharded ensembles inside a module, by the prefix of their keys."""
    named = module.named_modules()
    return {f"{name}." if name else "": each for name, each in named if isinstance(each, ShardedEnsemble)}


def whole_state(module: nn.Module, state: State) -> State:
    """Turn values under the names of this rank's parameters and buffers into those of an unsharded module."""
    state = dict(state)
    for prefix, ensemble in sharded_ensembles(module).items():
        _save_whole(ensemble, state, prefix)
    return state


def own_state(module: nn.Module, state: State) -> State:
    """Undo :func:`whole_state`."""
    state = dict(state)
    for prefix, ensemble in sharded_ensembles(module).items():
        _load_own_part(ensemble, state, prefix)
    return state


def _save_whole(ensemble: ShardedEnsemble, state: State, prefix: str, *_: Any) -> None:
    state.update({prefix + name: value for name, value in ensemble._join(_pop(state, f"{prefix}local.")).items()})


def _load_own_part(ensemble: ShardedEnsemble, state: State, prefix: str, *_: Any) -> None:
    state.update({f"{prefix}local.{name}": value for name, value in ensemble._split(_pop(state, prefix)).items()})


def _pop(state: State, prefix: str) -> State:
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}


def _has_learners(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _number(name: str) -> int:
    return int(name.split(".")[1])


def _renumber(name: str, shift: int) -> str:
    return f"learners.{_number(name) + shift}.{name.split('.', 2)[2]}"


class _Handle:
    """Lets a copy of the model keep the process group, which cannot itself be copied."""

    def __init__(self, value: Group) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Handle":
        return self
