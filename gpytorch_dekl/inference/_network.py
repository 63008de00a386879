"""A refined model's feature network and mean, and their state.

The state is a format. The user's tensors stand once, under ``trained.model.`` and their own names. The others are named
for their role, and give their own sizes. A ``description`` in JSON holds the rest.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

from .._data.standardization import Standardized
from .._files import as_bytes, from_bytes, parts, take
from .._gpytorch.kernels import Term
from .._utils.inputs import Inputs, Placement, flatten_rows, map_inputs, rows_shape, split_rows
from .._utils.layouts import as_called, whole_batch
from .._utils.memory import CHUNK_ROWS
from .._weights import Gaussian
from ..learners import FoldedTangent, LayerBases, Remoteness, RowTraced, Tangent
from ..models import DEKL, FunctionMean, from_weights
from ..variational import adopt_saved_family, family_of
from . import _old_states
from ._checks import user_name
from ._exact_function import ROW_BUFFERS
from ._functions import OwnColumns, own_terms
from ._given_kernels import GivenBlock
from ._trained import Trained

_FORMAT = "refined 4"
FEATURES = "covar_module.feature_network."


class RefinedFeatures(nn.Module):
    """Maps inputs to a linear block, a constant and a kernel block, each with a prior variance of about 1.

    It starts empty, and is filled from data or from a state.

    Attributes:
        trained: The frozen function whose tangent is the linear block, or else a head's features.
        input_layout: That of the inputs, as a :class:`Placement` names it.
        chunk_rows: How many rows pass through ``trained`` at a time.
        tangent: Of ``trained``, or ``None`` for a head.
        projection: A matrix that shortens the linear block, if that is long.
        linear_units: Standardises the linear block.
        input_units: Standardises x for the kernel block. Without them, that block reads the linear one.
        reads_x: Whether that block reads x as it is, for a kernel of the user's.
        own_columns: What the terms of the model's own kernel read, if the block has any. These follow the others.
        kernel_block: The features of a kernel. Until a state is loaded, it may be the kernel that those will take.
        rotation: A factor for each feature, or a matrix that also turns them so that the weights are independent.
        remoteness: For a classifier, one last feature of the kernel block's columns. No row has a say in its weight.
    """

    description: Tensor
    projection: Tensor | None
    rotation: Tensor
    linear_units: Standardized
    kernel_block: Any

    def __init__(self, trained: Trained, layout: str) -> None:
        super().__init__()
        self.trained, self.input_layout, self.chunk_rows = trained.features or trained.function, layout, CHUNK_ROWS
        self._old_names, self.reads_x = trained.old_names, False
        self.own_columns: TrainedMean | None = None
        self.tangent: Tangent | FoldedTangent | None = None
        self.input_units: Standardized | None = None
        self.remoteness: Remoteness | None = None
        for name in ("rotation", "projection", "description"):
            self.register_buffer(name, None)
        self._is_head = trained.features is not None

    @property
    def bayesian_layers(self) -> list[str]:
        """The names of the tangent's layers in the user's model."""
        return [user_name(each.name) for each in getattr(self.tangent, "layers", ())]

    def forward(self, x: Inputs) -> Tensor:
        """Compute the features."""
        return self.with_outputs(x)[0]

    def with_outputs(self, x: Inputs) -> tuple[Tensor, Tensor | None]:
        """Return the features, and the trained function's outputs ``(..., T, N)`` if they came on the way."""
        linear, columns, outputs = self.blocks(as_called(x, self.input_layout))
        features = torch.cat([linear, self.kernel_block(columns)], dim=-1)
        features = features @ self.rotation if self.rotation.dim() == 2 else features * self.rotation
        if self.remoteness is not None:
            features = torch.cat([features, self.remoteness(columns)], dim=-1)
        return features, outputs

    def blocks(self, x: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the linear block with a constant, the columns that the kernel reads, and any outputs."""
        linear, outputs = self.tangent_or_head(x)
        linear = self.linear_units(linear if self.projection is None else linear @ self.projection)
        if self.reads_x:
            columns = cast(Tensor, x).to(linear.dtype)
        else:
            columns = linear if self.input_units is None else self.input_units(cast(Tensor, x).to(linear.dtype))
        if self.own_columns is not None:
            columns = torch.cat([columns, self.own_columns(x).mT.to(linear.dtype)], dim=-1)
        return nn.functional.pad(linear / linear.size(-1) ** 0.5, (0, 1), value=1), columns, outputs

    def tangent_or_head(self, x: Inputs) -> tuple[Tensor, Tensor | None]:
        """As :meth:`with_outputs`, for the linear block before it is shortened and standardised."""
        if self.tangent is None:
            return self.trained(x), None
        if self.input_layout == "joined":
            batch, wanted = whole_batch(x)
            values = self.tangent(batch)[wanted]
        elif torch.compiler.is_exporting():
            values = self.tangent(flatten_rows(x)).unflatten(0, rows_shape(x))
        elif not rows_shape(x).numel():  # Not every layer can run on no rows.
            blank = map_inputs(lambda part: part.new_ones(1, *part.shape[1:]), flatten_rows(x))
            values = self.tangent(blank)[:0].unflatten(0, rows_shape(x))
        else:
            chunks = [self.tangent(rows) for rows in split_rows(flatten_rows(x), self.chunk_rows)]
            values = (torch.cat(chunks) if len(chunks) > 1 else chunks[0]).unflatten(0, rows_shape(x))
        num_outputs = self.tangent.blend.size(-1)
        return values[..., num_outputs:], values[..., :num_outputs].mT

    def adopt_own_terms(self, x: Inputs | None) -> list[Term]:
        """Return the terms of the model's kernel that the block keeps, at some rows, and give it their columns."""
        terms = [] if x is None else own_terms(self.trained, Placement.of(self.trained).inputs(x))
        self.own_columns = TrainedMean(OwnColumns(self.trained), x) if terms else None
        return terms

    def describe(self, **of_the_model: Any) -> None:
        """Write down what the tensors do not say."""
        tangent: Any = self.tangent
        blank, block = getattr(tangent, "blank", None), self.kernel_block
        description = {
            "format": _FORMAT,
            "layout": self.input_layout,
            "chunk_rows": self.chunk_rows,
            "layers": [[each.name, each.row_dim, each.reads_output] for each in getattr(tangent, "layers", ())],
            "folded": getattr(tangent, "names", None),
            "row": None if blank is None else map_inputs(_describe_tensor, getattr(blank, "inputs", blank)),
            "reads_x": self.reads_x,
            "kernel_block": block.describe() if isinstance(block, GivenBlock) else parts.pack(block, with_state=False),
            **of_the_model,
        }
        self.description = as_bytes(description).to(self.rotation.device)

    def prepare_to_load(self, model: DEKL, state: dict[str, Any], prefix: str) -> None:
        """Give the model that holds this network as many weights as a state dict has."""
        self._read(state, prefix + FEATURES)  # It may refuse, before q has changed.
        adopt_saved_family(model, state, prefix)
        model.num_features = family_of(model).num_inducing_points

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._read(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _read(self, state: dict[str, Any], prefix: str) -> None:
        if _old_states.is_version2(state, prefix):
            _old_states.from_version2(state, prefix, from_bytes(self.description) | {"folded": self._old_names})
        _old_states.from_version3(state, prefix)
        if "description" in (saved := take(state, prefix)):
            self._take_sizes(saved, read_description(saved["description"]))

    def _take_sizes(self, saved: dict[str, Tensor], description: dict[str, Any]) -> None:
        if self._is_head != ("tangent.blend" not in saved):
            raise ValueError(
                "The state and this model must both be heads, or both have a trainable network. Use load_refined."
            )
        own = {name: value.shape for name, value in self.trained.state_dict(prefix="trained.").items()}
        own = {name: shape for name, shape in own.items() if name.removeprefix("trained.") not in ROW_BUFFERS}
        if differing := [name for name in own if name in saved and saved[name].shape != own[name]] or [
            name for name, *_ in description["layers"] if name not in dict(self.trained.named_modules())
        ]:
            raise ValueError(
                f"The state is the refinement of another architecture, which differs in {differing[0]}. Build the "
                "model with the same layers and num_outputs as the one that was refined."
            )
        like = self.rotation
        self.input_layout, self.chunk_rows = description["layout"], description["chunk_rows"]

        def blank(name: str) -> Any:
            return like.new_empty(saved[name].shape) if name in saved else None

        def units(name: str) -> Any:
            return Standardized(blank(f"{name}.center"), blank(f"{name}.scale")) if f"{name}.center" in saved else None

        if not self._is_head:
            self.tangent = self._tangent(description, blank)
        self.rotation, self.projection = blank("rotation"), blank("projection")
        self.linear_units, self.input_units = units("linear_units"), units("input_units")
        self.reads_x, block = description.get("reads_x", False), description["kernel_block"]
        if "kernel" in block:
            given = getattr(self.kernel_block, "given", self.kernel_block)
            terms = self.adopt_own_terms(getattr(self.tangent, "blank", None))
            self.kernel_block = GivenBlock.described(block, given, terms).to(like)
        else:
            self.own_columns, self.kernel_block = None, parts.unpack(block, with_state=False).to(like)
        self.remoteness = Remoteness(len(saved["remoteness.rate"])).to(like) if "remoteness.rate" in saved else None
        self.description = as_bytes(description).to(like.device)

    def _tangent(self, description: dict[str, Any], blank: Any) -> Tangent | FoldedTangent:
        row, blend = description["row"], blank("tangent.blend")
        example = None if row is None else as_called(map_inputs(_described_tensor, row), self.input_layout)
        if description["folded"]:
            signs = blank("tangent.signs").to(torch.int8)
            return FoldedTangent(self.trained, example, description["folded"], blend, signs)
        layers = []
        for at, (name, row_dim, *saved) in enumerate(description["layers"]):
            [reads_output] = saved or [_old_states.reads_output(self.trained.get_submodule(name))]
            bases = blank(f"tangent.layers.{at}.of_inputs"), blank(f"tangent.layers.{at}.of_slopes")
            layers.append(LayerBases(name, row_dim, reads_output, *bases))
        return Tangent(self.trained, example, blend, layers)


class TrainedMean(RowTraced):
    """The trained function, as a mean. Its tensors are in the state of the :class:`RefinedFeatures`."""

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Ignore the second copy of them that format 2 kept here."""


def assemble(
    features: RefinedFeatures, trained: Trained, weights: Gaussian, line: Tensor, num_outputs: int | None
) -> DEKL:
    """Return the model whose mean is a ``line`` in the trained one: the factors and the constants, ``(2, T)``."""
    example = getattr(features.tangent, "blank", None)
    factor, constant = map(Tensor.clone, line)
    if trained.has_learned:
        known = trained.known and TrainedMean(trained.known, example)
        mean = FunctionMean(TrainedMean(trained.function, example), factor, constant, known)
    else:  # A head's function is its prior mean, which is all known or not at all.
        mean = FunctionMean(
            trained.function, factor if trained.known is None else torch.ones_like(factor), constant, None
        )
    return from_weights(features, weights, num_outputs=num_outputs, mean_module=mean).eval()


def read_description(tensor: Tensor) -> dict[str, Any]:
    """Undo :meth:`RefinedFeatures.describe`."""
    description = from_bytes(tensor)
    if description["format"] != _FORMAT:
        raise ValueError(f"The state has format {description['format']!r}, not {_FORMAT!r}. Upgrade the package.")
    return description


def _describe_tensor(tensor: Tensor) -> str:
    return " ".join([str(tensor.dtype).removeprefix("torch."), *map(str, tensor.shape)])


def _described_tensor(text: str) -> Tensor:
    dtype, *shape = text.split()
    return torch.ones(*map(int, shape), dtype=getattr(torch, dtype))
