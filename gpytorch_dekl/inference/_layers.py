"""Choosing the layers of a tangent, and the directions that it keeps of each.

Round its trained weights W₀, a network is f(x; W) ≈ f(x; W₀) + J(x)·(W - W₀). For a linear layer with the input a and
the output gradient g, J is the outer product g·aᵀ, summed over the layer's positions. Both factors are projected on
their leading directions, so a layer gives (Uᵀg)·(Vᵀa)ᵀ as its features.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._utils.inputs import Inputs, at_least_float32, leaves, rows_shape, select_rows, split_rows
from .._utils.layouts import Joined, whole_batch
from .._utils.memory import CHUNK_NUMEL, CHUNK_ROWS
from .._utils.random import fill_normal, fill_uniform
from ..learners import Call, LayerBases, Tangent, grad_outputs_at, inputs_at, is_linear, recording, set_recording_hook
from ._functions import Trained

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
    names = {layer: name for name, layer in function.named_modules()}
    four_rows = torch.arange(4, device=leaves(sample[0])[0].device) % rows_shape(sample[0])[0]
    example, _ = whole_batch(select_rows(sample[0], Tensor.index_select, four_rows))
    heard = [*filter(is_linear, names), *trained.layers]
    for layer in heard:
        set_recording_hook(layer)
    with recording(dict.fromkeys(heard, Tensor.numel)) as calls:
        outputs = function(example)
        row_numel = sum(call.kept + call.shift.numel() for call in calls) // outputs.size(-1)
        blend = torch.eye(len(outputs), dtype=at_least_float32(outputs.dtype), device=outputs.device)
        if len(blend) > _MAX_GRADIENTS:
            blend = fill_normal(blend[:_MAX_GRADIENTS].clone(), generator)
        calls = [call for call in calls if call.layer in trained.layers]
        row_dims = _row_dims(calls if trained.are_named else _last(calls), outputs, blend, is_joined)
    for layer in heard:
        set_recording_hook(layer, on=layer in row_dims)
    if trained.are_named and not row_dims:
        raise ValueError("layers= names no linear or convolutional layer that acts on each row. Name a later one.")

    chunk_rows = min(CHUNK_ROWS, 1 + CHUNK_NUMEL // (1 + row_numel))
    pieces = (
        [whole_batch(x)[0] for x in sample] if is_joined else [y for x in sample for y in split_rows(x, chunk_rows)]
    )
    vectors = [each for x in pieces if row_dims for each in _vectors(function, x, list(row_dims), blend, generator)]
    num_groups = sum({each.layer: len(each.inputs) for each in vectors}.values())
    layers = []
    for layer, row_dim in row_dims.items():
        own = [each for each in vectors if each.layer is layer]
        inputs, grad_outputs = (
            torch.cat([each.inputs for each in own], 1),
            torch.cat([each.grad_outputs for each in own], 1),
        )
        width = max(1, min(_LAYER_WIDTH, _MAX_WIDTH // num_groups))
        of_inputs, of_slopes = _bases(pad(inputs, (0, 1), value=1).to(blend), grad_outputs.to(blend), width)
        layers.append(
            LayerBases(names[layer], row_dim, of_inputs, of_slopes.unflatten(1, (len(blend), -1)).transpose(0, 1))
        )
    return Choice(Tangent(function, None if is_joined else example, blend, layers), chunk_rows)


def _last(calls: list[Call]) -> list[Call]:
    """Return the calls of the last layers that the budget allows."""
    layers: dict[Any, int] = {}
    for call in reversed(calls):
        if sum(layers.values()) < _MAX_WEIGHTS:
            layers[call.layer] = call.layer.weight.numel() if is_linear(call.layer) else 0
    return [call for call in calls if call.layer in layers]


def _row_dims(calls: list[Call], outputs: Tensor, blend: Tensor, is_joined: bool) -> dict[nn.Module, int]:
    """Find which dimension of each layer counts the rows: that in which the even rows' gradient avoids the odd ones.

    A layer has none if it acts on the nodes of graphs, or on something that all rows share.
    """
    num_rows, candidates, reached = outputs.size(-1), dict[nn.Module, set[int]](), set()
    is_even = torch.arange(num_rows, device=outputs.device) % 2 == 0
    # Unequal weights, since outputs that always sum to one have no gradient together.
    weight = (blend * torch.arange(1, len(blend) + 1).to(blend)[:, None]).sum(0)[:, None] * is_even
    for call, grad_outputs in zip(calls, grad_outputs_at(calls, outputs, weight) if calls else [], strict=True):
        found = set()
        for dim, size in enumerate(grad_outputs.shape[1:-1], 1):
            may_count_rows = size == num_rows or (size % num_rows == 0 and not is_joined)
            if may_count_rows and not grad_outputs.movedim(dim, 0).reshape(num_rows, -1)[~is_even].any():
                found.add(dim)
        candidates[call.layer] = candidates.get(call.layer, found) & found
        if grad_outputs.any():
            reached.add(call.layer)
    return {layer: min(dims) for layer, dims in candidates.items() if dims and layer in reached}


class _Vectors(NamedTuple):
    """What one call of a layer reads at M positions, ``(G, M, in)``, and its output gradients, ``(G, M, B·out)``."""

    layer: nn.Module
    inputs: Tensor
    grad_outputs: Tensor


def _vectors(
    function: nn.Module, x: Inputs, layers: Sequence[nn.Module], blend: Tensor, generator: torch.Generator
) -> Iterator[_Vectors]:
    """Draw as many places as there are rows, by how much they move the outputs. Padding is then left out."""
    with recording(dict.fromkeys(layers, lambda inputs: inputs.detach().clone())) as calls:
        outputs = function(x)
        calls = list(calls)
        by_blend = [grad_outputs_at(calls, outputs, each[:, None]) for each in blend]
    for call, *parts in zip(calls, *by_blend, strict=True):
        grad_outputs = torch.cat(parts, dim=-1)
        sizes = grad_outputs.float().norm(dim=-1).sum(0)
        sizes = sizes / fill_uniform(torch.empty_like(sizes), 0, 1, generator)
        places = torch.unravel_index(sizes.flatten().topk(outputs.size(-1)).indices, sizes.shape)
        yield _Vectors(
            call.layer, inputs_at(call.layer, call.kept, places), grad_outputs.movedim(0, -2)[places].transpose(0, 1)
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
