"""The last step of a fit with no epochs: error bars from held-out rows.

The trained noise follows the training residuals, and q follows the last layer alone, so both are too narrow. The mean
m stays as it is. With the trained variance v, the held-out rows are taken to be

    f ~ N(m, s·v),    y ~ p(y | f, θ).

The calibration starts from the most probable θ with s = 1, or where there is no θ, from the most probable s ≥ 1.
"""

import copy
from itertools import chain

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from .._data.rows import Rows
from .._utils import collectives
from .._utils.collectives import Group
from .._utils.memory import CHUNK_ROWS, CHUNK_SIZE
from .._utils.minimize import minimize
from ..likelihoods import NOISE_PARAMETERS, EachOutput, LikelihoodParameters, Response, response_of
from ..variational import can_widen, widen
from ._calibration import HeldOut, calibrate
from ._holdout import Validation
from ._objective import Objective

# The prior deviation of θ round its trained value, and of log s. Training can leave them wrong by orders of magnitude.
_START_STDDEV = 3.0


@torch.no_grad()
def set_error_bars(objective: Objective, validation: Validation, row_group: Group, earlier: Likelihood | None) -> None:
    """Calibrate each model of a batch. If it may have trained on these rows, its noise stays at least the earlier."""
    model, likelihood = objective.model, objective.likelihood
    chunks = [_predictions(objective, rows) for rows in validation.source.chunks(CHUNK_ROWS)]
    by_chunk = zip(*chain(*collectives.gather(chunks, row_group)), strict=True)
    mean, variance, y = (torch.cat(parts, dim=-2) for parts in by_chunk)
    every = slice(None, None, -(-y.size(-2) // (4 * CHUNK_SIZE)))  # More rows would not change a calibration.
    mean, variance, y = (part[..., every, :].to(objective.device, torch.float64) for part in (mean, variance, y))

    # Models that share their likelihood's parameters are calibrated together.
    shape = next(likelihood.parameters(), mean[..., 0]).shape[:-1]
    owners = torch.arange(shape.numel(), device=y.device).view(shape).expand(y.shape[:-2])
    may_widen, factors = can_widen(model) and not objective.is_evidence, torch.ones_like(mean[..., 0, :])
    for number in range(shape.numel()):
        own, is_own = _one_of(likelihood, shape, number), owners == number
        means, variances, targets = (part[is_own].flatten(0, -2) for part in (mean, variance, y))
        weight = torch.full_like(targets[:, :1], 1 / int(is_own.sum()))
        held_out = HeldOut(means[None], variances, 0 * means, targets, weight, num_groups=validation.num_groups)
        response = response_of(own)
        if isinstance(objective.response, EachOutput):
            response = EachOutput(response, y.size(-1))
        factors[is_own] = _calibrate(response, held_out, may_widen)
        for parameter, value in zip(likelihood.parameters(), own.parameters(), strict=True):
            parameter.view(shape.numel(), -1)[number] = value
    if may_widen:
        widen(model, factors)
    if earlier is not None:
        for (name, parameter), value in zip(likelihood.named_parameters(), earlier.parameters(), strict=True):
            if name.endswith(NOISE_PARAMETERS):
                parameter.clamp_(min=value)
    objective.mll.train().eval()


def _predictions(objective: Objective, rows: Rows) -> tuple[Tensor, ...]:
    """Return the latent mean and variance ``(..., N, L)`` and the packed targets ``(..., N, P)``, on the CPU."""
    mean, variance = objective.moments(rows)
    parts = [rows.y] if rows.noise is None else torch.broadcast_tensors(rows.y, rows.noise.to(rows.y))
    y = torch.cat([part.unsqueeze(-1) if rows.row_dim == -1 else part for part in parts], dim=-1)
    return mean.cpu(), variance.cpu(), y.expand(*mean.shape[:-1], -1).cpu()


def _one_of(likelihood: Likelihood, shape: torch.Size, number: int) -> Likelihood:
    """Return a float64 copy of one likelihood of a batch."""
    own = copy.deepcopy(likelihood).double()
    for tensor in chain(own.parameters(), own.buffers()):  # Constraints and priors may have the batch shape too.
        if shape and tensor.shape[:-1] == shape:
            tensor.data = tensor.flatten(0, -2)[number]
    return own


def _calibrate(response: Response, held_out: HeldOut, may_widen: bool) -> Tensor:
    """Leave θ in the likelihood, and return the factor ``(L,)`` on the latent variance."""
    mean, variance, y = held_out.means[0], held_out.variance, held_out.y
    parameters = LikelihoodParameters(response, variance.mean(0).sqrt())
    trained, num_factors = parameters.read(like=y), 1 if response.has_temperature else mean.size(-1)

    def unpack(raw: Tensor) -> tuple[Tensor, Tensor]:
        log_factor, change = (_START_STDDEV * raw).split([num_factors, len(trained)])
        factor = log_factor.clamp_min(0).exp() if may_widen and not len(trained) else torch.ones_like(log_factor)
        return factor, trained + response.parameter_unit * change

    def loss(raw: Tensor) -> Tensor:
        factor, values = unpack(raw)
        with parameters.replaced_by(values):
            log_density = response.log_marginal(y, mean, factor * variance).sum() + parameters.log_prior()
        return 0.5 * raw.square().sum() - log_density

    factor, start = unpack(minimize(loss, y.new_zeros(num_factors + len(trained)), reach=1 / _START_STDDEV))
    return factor * calibrate(held_out._replace(variance=factor * variance), parameters, start, keep_mean=True).factor
