"""The posterior of a refinement under any likelihood: in which units it is found, and which rows check it."""

import torch
from torch import Tensor

from ..likelihoods import Response, in_units
from ..training import hold_out
from ._design import Chunk, Design, Posterior
from ._features import Layout
from ._gaussian import TRUST
from ._laplace import blind_checks, laplace_posterior


def general_posterior(
    design: Design,
    is_unseen: Tensor,
    sketches: Tensor,
    layout: Layout,
    response: Response,
    generator: torch.Generator,
    *,
    has_learned: bool,
    keep_mean: bool,
) -> Posterior:
    """Return the posterior, and fit the likelihood's parameters in place."""

    def checked(design: Design, response: Response) -> Posterior:
        if is_unseen.any():
            training, checks = design[~is_unseen] or design, design[is_unseen].sample(generator)
        else:
            is_held_out = hold_out(sketches, response, generator)
            training = design[~is_held_out]
            held_out = design[is_held_out] or design  # One row can only check itself.
            if layout.is_flattered:
                training, checks = design, blind_checks(training, held_out, layout, response, generator)
            else:
                checks = held_out.sample(generator)
        found = laplace_posterior(design, training, checks, layout, response, keep_mean=keep_mean)
        return found.with_the_offset_as_mean() if keep_mean else found

    if response.has_stock_units:
        return checked(design, response)

    rows = design.sample(generator)
    numbers = response.as_numbers(rows.targets.double())
    center, unit = response.units(numbers - rows.known[:, : numbers.size(-1)])
    trust = 1.0 if keep_mean else TRUST * has_learned
    shift = center if keep_mean else (rows.offset - rows.known).double().mean(0)

    def standardised(chunk: Chunk) -> Chunk:
        offset = chunk.known + trust * (chunk.offset - chunk.known - shift)
        return chunk._replace(offset=offset / unit, known=chunk.known / unit)

    with in_units(response, center, unit) as standard:
        found = checked(design.changed(standardised), standard)
    # The outputs share the features, which carry the largest unit.
    part, factor = (unit / unit.max())[:, None], trust * found.factor
    constant = center - factor * shift + unit * found.constant
    return Posterior(found.rotation * unit.max(), part * found.mean, part * found.stddev, factor, constant)
