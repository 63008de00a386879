"""Whether a network's outputs are the latent values that a likelihood takes them for.

Networks often end in a sigmoid, a softmax or a softplus, or predict standardised targets. So the training rows are also
scored under other readings of the outputs, each with the likelihood's best parameters. If one of those fits them much
better, and better than a constant does, that is what the network was trained for.
"""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._data.rows import Rows
from .._utils.minimize import minimize
from .._utils.scales import moments
from .._utils.warning import warn
from ..likelihoods import LikelihoodParameters, Response

# In nats over all rows. If the outputs are right, another reading gains this much in under 5% of data sets.
_DECISIVE = 3.0
# A line can fit fewer rows than this by chance.
_FEWEST_ROWS = 10
# What a line must gain, in nats a row, for a warning and for an error. It also improves on a network that is merely
# poor. Under Gaussian noise, these stand for errors that are 1.3 and 7 times as large as they need be.
_SUSPECT_GAIN, _GAIN_OF_OTHER_UNITS = 0.25, 2.0
# A sigmoid in float32 gives exactly 1 from about this logit on.
_SATURATED = 17.0


def check_link(response: Response, sample: Sequence[Rows], of_pieces: Sequence[Tensor], *, keep_mean: bool) -> None:
    """Take pieces of a sample, and the outputs ``(T, N)`` for each. Other units do no harm unless the mean is kept."""
    trained_on = [(rows, own) for rows, own in zip(sample, of_pieces, strict=True) if not rows.is_held_out]
    if not trained_on:
        return
    y = torch.cat([response.pack(rows) for rows, _ in trained_on]).double()
    outputs = torch.cat([own.mT for _, own in trained_on]).double()
    readings = list(_readings(response, y, outputs))
    if not readings and not keep_mean:
        return

    response = copy.deepcopy(response)
    center, unit = response.units(y, torch.zeros_like(outputs), torch.ones_like(y[:, :1]))
    likelihood, name = LikelihoodParameters(response, unit), type(response.likelihood).__name__
    as_given = _log_likelihood(likelihood, y, outputs)
    to_beat = max(as_given + _DECISIVE, _log_likelihood(likelihood, y, center.expand_as(outputs)))
    if any(_log_likelihood(likelihood, y, latent) > to_beat for latent in readings):
        raise ValueError(
            f"The network's outputs look like probabilities, rates or variances, but {name} expects the values before "
            "the last sigmoid, softmax, exp or softplus. Return those: logits, or a mean and a log variance. For log "
            "rates, pass CountLikelihood."
        )
    if keep_mean and len(y) >= _FEWEST_ROWS:
        gain = (_under_the_best_line(likelihood, y, outputs, center) - as_given - _DECISIVE) / len(y)
        message = (
            f"Under {name}, the network's outputs fit the training rows far better once they are scaled and shifted. "
            "They may be in other units than y, or in another order or form. Mend that, or leave out keep_mean."
        )
        if gain > _GAIN_OF_OTHER_UNITS:
            raise ValueError(message)
        if gain > _SUSPECT_GAIN:
            warn(message)


def _readings(response: Response, y: Tensor, outputs: Tensor) -> Iterator[Tensor]:
    """Undo each last layer that could have given all the outputs, or the last one alone."""
    if response.is_real and outputs.size(-1) == response.targets(y).size(-1):
        return  # Any last layer may give a mean.
    if response.has_temperature and outputs.max() > 1:
        return  # These are no probabilities.
    before_softplus = outputs + torch.log(-torch.expm1(-outputs))
    before_log_sigmoid = outputs.exp().logit()
    log_variances = 2 * outputs.log()
    for latent in (outputs.logit(), outputs.log(), before_softplus, before_log_sigmoid, log_variances):
        latent = torch.where(latent.isinf(), _SATURATED * latent.sign(), latent)
        last_alone = torch.cat([outputs[:, :-1], latent[:, -1:]], dim=-1)
        yield from (each for each in (latent, last_alone) if not each.isnan().any())


def _log_likelihood(likelihood: LikelihoodParameters, y: Tensor, f: Tensor) -> float:
    """Return that of all rows, under the likelihood's best parameters."""

    def at(parameters: Tensor) -> Tensor:
        with likelihood.replaced_by(parameters):
            return likelihood.response.log_density(y, f).sum()

    start = likelihood.start(torch.ones_like(likelihood.unit))
    best = minimize(lambda parameters: -at(parameters), start) if len(start) else start
    return at(best).nan_to_num(-torch.inf).item()


def _under_the_best_line(likelihood: LikelihoodParameters, y: Tensor, outputs: Tensor, center: Tensor) -> float:
    """Return the log likelihood once each output has its best slope and intercept."""
    mean, stddev = moments(outputs)
    likelihood.write(likelihood.start(torch.ones_like(center)))

    def latent(line: Tensor) -> Tensor:
        return center + likelihood.unit * (line[0] + line[1] * (outputs - mean) / stddev)

    def loss(line: Tensor) -> Tensor:
        return -likelihood.response.log_density(y, latent(line)).sum()

    return _log_likelihood(likelihood, y, latent(minimize(loss, center.new_zeros(2, len(center)))))
