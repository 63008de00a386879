"""Whether a network's outputs are the latent values that a likelihood takes them for.

Networks often end in a sigmoid, a softmax or a softplus, or predict standardised targets. So the training rows are also
scored under other readings of the outputs, each with the likelihood's best parameters. If one of those fits them much
better, and better than a constant does, that is what the network was trained for.
"""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from .._utils.minimize import minimize
from .._utils.scales import moments
from ..likelihoods import LikelihoodParameters, Response

# One reading is better than another if it gains this many standard errors.
_SIGNIFICANT = 3.0
# In nats a row. A line also improves on a network that is merely poor, but not by as much. Under Gaussian noise, it
# stands for an error that is seven times as large as it need be.
_GAIN_OF_OTHER_UNITS = 2.0


def check_link(response: Response, y: Tensor, outputs: Tensor, *, keep_mean: bool) -> None:
    """Take float64 packed targets and outputs ``(N, L)``. Other units do no harm unless the mean is kept."""
    are_means = response.is_real and outputs.size(-1) == response.targets(y).size(-1)
    readings = [] if are_means else list(_readings(outputs))
    if not readings and not keep_mean:
        return
    response = copy.deepcopy(response)
    center, unit = response.units(y, torch.zeros_like(outputs), torch.ones_like(y[:, :1]))
    likelihood = LikelihoodParameters(response, unit)
    as_given = _log_densities(likelihood, y, outputs)
    of_constant = _log_densities(likelihood, y, center.expand_as(outputs))

    def refuse_if_better(densities: Tensor, least_gain: float, advice: str) -> None:
        if _is_better(densities - least_gain, as_given) and _is_better(densities, of_constant):
            raise ValueError(
                f"{type(response.likelihood).__name__} takes the network's outputs for its latent values, but they fit "
                f"the training rows far better {advice}."
            )

    for latent in readings:
        advice = (
            "as probabilities, rates, variances or standard deviations. Leave out the last sigmoid, softmax, exp or "
            "softplus, and return logits, log rates, or a mean and a log variance"
        )
        refuse_if_better(_log_densities(likelihood, y, latent), 0.0, advice)
    if keep_mean:
        advice = "in other units. Give y in the network's units, or leave out keep_mean"
        refuse_if_better(_under_the_best_line(likelihood, y, outputs, center), _GAIN_OF_OTHER_UNITS, advice)


def _readings(outputs: Tensor) -> Iterator[Tensor]:
    """Undo each last layer that could have given all the outputs, or the last one alone."""
    before_softplus = outputs + (-(-outputs).expm1()).log()
    log_variances = 2 * outputs.log()
    for latent in (outputs.logit(), outputs.log(), before_softplus, log_variances):
        # A sigmoid in float32 gives exactly 1 from about 17 on.
        latent = latent.nan_to_num(torch.nan, posinf=17, neginf=-17)
        for each in [latent, torch.cat([outputs[:, :-1], latent[:, -1:]], dim=-1)][: outputs.size(-1)]:
            if not each.isnan().any():
                yield each


def _log_densities(likelihood: LikelihoodParameters, y: Tensor, f: Tensor) -> Tensor:
    """Return each row's, under the best θ."""

    def at(parameters: Tensor) -> Tensor:
        with likelihood.replaced_by(parameters):
            return likelihood.response.log_density(y, f).sum(-1)

    start = likelihood.start(torch.ones_like(likelihood.unit))
    return at(minimize(lambda parameters: -at(parameters).sum(), start) if len(start) else start)


def _under_the_best_line(likelihood: LikelihoodParameters, y: Tensor, outputs: Tensor, center: Tensor) -> Tensor:
    """Return each row's log density, once each output has its best slope and intercept."""
    mean, stddev = moments(outputs)
    likelihood.write(likelihood.start(torch.ones_like(center)))

    def latent(line: Tensor) -> Tensor:
        return center + likelihood.unit * (line[0] + line[1] * (outputs - mean) / stddev)

    line = minimize(
        lambda line: -likelihood.response.log_density(y, latent(line)).sum(), center.new_zeros(2, len(center))
    )
    return _log_densities(likelihood, y, latent(line))


def _is_better(densities: Tensor, others: Tensor) -> bool:
    gains = densities - others
    return bool(gains.mean() > _SIGNIFICANT * gains.std(correction=0) / len(gains) ** 0.5)
