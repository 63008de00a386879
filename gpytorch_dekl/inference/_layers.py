"""Choosing the layers of a tangent, and the directions that it keeps of each.

Round its trained weights W₀, a network is f(x; W) ≈ f(x; W₀) + J(x)·(W - W₀). For a linear layer with the input a and
the output gradient g, J is the outer product g·aᵀ, summed over the layer's positions. Both factors are projected on
their leading directions, so a layer gives (Uᵀg)·(Vᵀa)ᵀ as its features.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._utils.inputs import Inputs, at_least_float32, split_rows
from .._utils.layouts import Joined, whole_batch
from .._utils.memory import CHUNK_NUMEL, CHUNK_ROWS
from .._utils.random import fill_normal, fill_uniform
from .._utils.warning import warn
from ..learners import (
    Layer,
    LayerBases,
    Tangent,
    grad_outputs_at,
    hooked,
    listening,
    recording,
    set_recording_hook,
    weight_of,
)
from ._checks import few_rows, user_name
from ._layer_checks import used_without_a_call, verify_layers
from ._trained import Trained

# Layers are taken from the last, until they hold this many weights. A backward pass through more gains little.
_MAX_WEIGHTS = 500_000
# The most features of one layer, and of all.
_LAYER_WIDTH, _MAX_WIDTH = 512, 4096
# Each of these costs a backward pass. More outputs are blended at random into this many.
_MAX_GRADIENTS = 3


class Choice(NamedTuple):
    """A tangent, and how many rows may pass through it at a time."""

    tangent: Tangent
    chunk_rows: int


def choose_tangent(trained: Trained, sample: list[Inputs], generator: torch.Generator) -> Choice:
    """Take pieces of a sample of rows."""
    function, is_joined = trained.function, isinstance(sample[0], Joined)
    names, example = {module: name for name, module in function.named_modules()}, few_rows(sample[0])
    outputs, called, row_numel = _listen(function, example, trained.layers)
    blend = torch.eye(len(outputs), dtype=at_least_float32(outputs.dtype), device=outputs.device)
    if len(blend) > _MAX_GRADIENTS:
        blend = fill_normal(blend[:_MAX_GRADIENTS].clone(), generator)
    row_dims, faults = verify_layers(function, example, _last(called) if trained.named is None else called, is_joined)
    covered = {part for module in called for part in module.modules()}
    faults |= used_without_a_call(function, example, [each for each in trained.layers if each not in covered])
    _report_left_out(trained, {layer.module for layer in row_dims}, {names[each]: why for each, why in faults.items()})
    for layer in row_dims:
        set_recording_hook(layer.module)

    chunk_rows = min(CHUNK_ROWS, 1 + CHUNK_NUMEL // (1 + row_numel))
    pieces = (
        [whole_batch(x)[0] for x in sample] if is_joined else [y for x in sample for y in split_rows(x, chunk_rows)]
    )
    vectors = [each for x in pieces if row_dims for each in _vectors(function, x, list(row_dims), blend, generator)]
    num_groups = sum({each.layer: len(each.inputs) for each in vectors}.values())
    layers = []
    for layer, row_dim in row_dims.items():
        own = [each for each in vectors if each.layer == layer]
        inputs = pad(torch.cat([each.inputs for each in own], 1), (0, 1), value=1)
        grad_outputs = torch.cat([each.grad_outputs for each in own], 1)
        width = max(1, min(_LAYER_WIDTH, _MAX_WIDTH // num_groups))
        of_inputs, of_slopes = _bases(inputs.to(blend), grad_outputs.to(blend), width)
        of_slopes = of_slopes.unflatten(1, (len(blend), -1)).transpose(0, 1)
        layers.append(LayerBases(names[layer.module], row_dim, layer.reads_output, of_inputs, of_slopes))
    return Choice(Tangent(function, None if is_joined else example, blend, layers), chunk_rows)


def _listen(function: nn.Module, x: Inputs, candidates: Collection[nn.Module]) -> tuple[Tensor, list[nn.Module], int]:
    """Return the outputs, the candidates in the order of their first calls, and the numbers that a row's pass holds."""
    heard = {*candidates, *(module for module in function.modules() if weight_of(module) is not None)}
    sizes: dict[nn.Module, int] = Counter()

    def count(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        sizes[module] += sum(part.numel() for part in (*inputs[:1], output) if isinstance(part, Tensor))

    with hooked(heard), listening(count):
        outputs = function(x)
    return outputs, [module for module in sizes if module in candidates], sum(sizes.values()) // outputs.size(-1)


def _last(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the last layers that the budget allows."""
    sizes = [0 if (weight := weight_of(module)) is None else weight.numel() for module in reversed(modules)]
    count = sum(later < _MAX_WEIGHTS for later in accumulate(sizes[:-1], initial=0))
    return modules[-count:]


def _report_left_out(trained: Trained, kept: set[nn.Module], faults: dict[str, str]) -> None:
    """Refuse a name of the user's under which no layer is kept. Warn of any other layer that failed a check."""
    reasons = " ".join(f"{user_name(name)!r} {why}." for name, why in list(faults.items())[:3])
    reasons = reasons or "A layer must be a module with a weight matrix, outside no_grad() and not before detach()."
    for name, modules in (trained.named or {}).items():
        if kept.isdisjoint(modules):
            raise ValueError(
                f"layers= names {name!r}, which holds no linear, convolutional or attention layer that can be made "
                f"Bayesian. {reasons} Name a later layer that the outputs depend on, or leave out layers=."
            )
    if not kept:
        warn(f"No layer of the network can be made Bayesian, so only its outputs are. {reasons}")
    elif faults:
        warn(
            f"refine leaves the weights of {len(faults)} layer(s) as they are. {reasons} The result's bayesian_layers "
            "lists the others. Pass those as layers= to silence this."
        )


class _Vectors(NamedTuple):
    """What one call of a layer reads at M positions, ``(G, M, in)``, and its output gradients, ``(G, M, B·out)``."""

    layer: Layer
    inputs: Tensor
    grad_outputs: Tensor


def _vectors(
    function: nn.Module, x: Inputs, layers: Sequence[Layer], blend: Tensor, generator: torch.Generator
) -> Iterator[_Vectors]:
    """Draw as many places as there are rows, by how much they move the outputs. Padding is then left out."""
    with recording(dict.fromkeys(layers, lambda values: values.detach().clone())) as calls:
        outputs = function(x)
        calls = list(calls)
        by_blend = [grad_outputs_at(calls, outputs, each[:, None]) for each in blend]
    for call, *parts in zip(calls, *by_blend, strict=True):
        grad_outputs = torch.cat(parts, dim=-1)
        sizes = grad_outputs.float().norm(dim=-1).sum(0)
        sizes = sizes / fill_uniform(torch.empty_like(sizes), 0, 1, generator)
        places = torch.unravel_index(sizes.flatten().topk(min(outputs.size(-1), sizes.numel())).indices, sizes.shape)
        yield _Vectors(
            call.layer, call.layer.read_at(call.kept, places), grad_outputs.movedim(0, -2)[places].transpose(0, 1)
        )


def _bases(inputs: Tensor, grad_outputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the R and S leading directions of vectors ``(G, M, ...)`` that keep the most, with R·S within a width."""
    (of_inputs, input_part), (of_slopes, gradient_part) = _directions(inputs, width), _directions(grad_outputs, width)
    # The last layer's output gradients are the same in every row, so it has no use for further directions of them.
    gradient_ranks = torch.arange(1, 2 + int((gradient_part < 1 - 1e-5).sum()), device=inputs.device)
    input_ranks = (width // gradient_ranks).clamp(1, len(input_part))
    best = (
        input_part[input_ranks - 1] * gradient_part[(gradient_ranks - 1).clamp_max(len(gradient_part) - 1)]
    ).argmax()
    return of_inputs[..., : input_ranks[best]], of_slopes[..., : gradient_ranks[best]]


def _directions(vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the leading directions as columns, and the part of the vectors' spread that each and those before hold."""
    vectors = pad(vectors, (0, 0, 0, max(0, count - vectors.size(1))))  # New rows may use what few have not.
    _, spreads, directions = torch.linalg.svd(vectors, full_matrices=False)
    kept = spreads.sum(0)[:count].cpu().cumsum(0).to(spreads)  # Deterministic mode refuses this sum on a GPU.
    return directions.mT, (kept / kept[-1]).nan_to_num(1)
