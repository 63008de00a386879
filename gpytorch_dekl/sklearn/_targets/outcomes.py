"""The distribution of a target, given the mean and the deviation of its latent value.

y is an increasing function of one standard normal score. So its quantiles are that function's values, its density comes
from a change of variables, and its moments from quadrature over the score.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._utils.random import fill_uniform
from .curves import MonotoneCurve

# Moments are sums over this many evenly spaced normal scores, out to this many deviations.
_NUM_NODES, _REACH = 97, 4.8


class Outcome(nn.Module):
    """y = clamp(round(warp(mean + stddev·residual(z)))), for a standard normal score z.

    The warp gives skew, the residual heavy tails, the rounding counts, and the clamp a mass at either end. A new one is
    Gaussian. Its methods take tensors ``(T, ...)`` of one number of dimensions, which broadcast.

    Attributes:
        lower: With ``upper``, the least and the most that y can be, ``(T,)``.
        rounding: 1 for a target of whole numbers, and else 0: ``(T,)``.
    """

    lower: Tensor
    upper: Tensor
    rounding: Tensor
    _nodes: Tensor
    _weights: Tensor

    def __init__(self, num_targets: int) -> None:
        super().__init__()
        self.warp, self.residual = MonotoneCurve(num_targets), MonotoneCurve(num_targets)
        for name, value in {"lower": -math.inf, "upper": math.inf, "rounding": 0.0}.items():
            self.register_buffer(name, torch.full((num_targets,), value, dtype=torch.float64))
        nodes = torch.linspace(-_REACH, _REACH, _NUM_NODES, dtype=torch.float64)
        weights = (-0.5 * nodes.square()).softmax(0)
        self.register_buffer("_nodes", nodes / (weights @ nodes.square()).sqrt(), persistent=False)
        self.register_buffer("_weights", weights, persistent=False)

    @classmethod
    def stack(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        """Join the outcomes of single targets."""
        states = [outcome.state_dict() for outcome in outcomes]
        stacked = cls(len(outcomes)).to(outcomes[0].lower.device)
        stacked.load_state_dict({name: torch.cat([state[name] for state in states]) for name in states[0]})
        return stacked

    def forward(self, mean: Tensor, stddev: Tensor, score: Tensor) -> Tensor:
        """Return the quantiles of y at these normal scores."""
        return self._round_and_clamp(self.warp(torch.addcmul(mean, stddev, self.residual(score))))

    def moments(self, mean: Tensor, stddev: Tensor, *, is_warped: bool = True) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of y, ``(T, N)``. A warp that is the identity would be half of the work."""
        latent = self._latent_nodes(mean, stddev)
        y = self._round_and_clamp(self.warp(latent) if is_warped else latent)
        y_mean = y @ self._weights
        return y_mean, (y - y_mean.unsqueeze(-1)).square() @ self._weights

    def unrounded_mean(self, mean: Tensor, stddev: Tensor) -> Tensor:
        """Return the mean of y without the rounding, which is smooth in the latent mean: ``(T, N)``."""
        y = self.warp(self._latent_nodes(mean, stddev))
        return y.clamp(*self.support(y)[:2]) @ self._weights

    def residual_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the mean square of the residual, ``(T, 1)``."""
        residuals = self._residual_nodes()
        return residuals @ self._weights, residuals.square() @ self._weights

    def interval(self, mean: Tensor, stddev: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normal scores of P(Y < y) and P(Y ≤ y). They are equal unless y has a mass of its own."""
        lower, upper, rounding = self.support(y)
        below = self._score(mean, stddev, torch.where(rounding > 0, y.ceil() - 0.5, y))[0]
        above = self._score(mean, stddev, torch.where(rounding > 0, y.floor() + 0.5, y))[0]
        below = torch.where(y <= lower, -math.inf, torch.where(y > upper, math.inf, below))
        above = torch.where(y < lower, -math.inf, torch.where(y >= upper, math.inf, above))
        return below, above

    def log_prob(self, mean: Tensor, stddev: Tensor, y: Tensor) -> Tensor:
        """Return the log of the density, or of the probability where y has a mass."""
        score, slope = self._score(mean, stddev, y)
        log_density = -0.5 * (score.square() + math.log(2 * math.pi)) - slope.log()
        _, near, far = _in_lower_tail(*self.interval(mean, stddev, y))
        log_near, log_far = torch.special.log_ndtr(near), torch.special.log_ndtr(far)
        log_mass = torch.where(near == far, -math.inf, log_near + (-(log_far - log_near).expm1()).log())
        lower, upper, rounding = self.support(y)
        return torch.where((rounding > 0) | (y <= lower) | (y >= upper), log_mass, log_density)

    def residuals(self, mean: Tensor, stddev: Tensor, y: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return (latent - mean) / stddev for observed targets. Where many latent values give y, one is drawn.

        Without a generator it is their median.
        """
        below, above = self.interval(mean, stddev, y)
        sign, near, far = _in_lower_tail(below, above)
        share = torch.full_like(near, 0.5)
        share = share if generator is None else fill_uniform(share, 0, 1, generator)
        low, high = (torch.special.log_ndtr(end).exp() for end in (far, near))
        drawn = torch.special.ndtri(low.lerp(high, share))
        return self.residual(sign * torch.where((near == far) | drawn.isinf(), near, drawn))

    def support(self, like: Tensor) -> list[Tensor]:
        """Return ``lower``, ``upper`` and ``rounding``, shaped to broadcast with a tensor ``(T, ...)``."""
        return [part.view(-1, *[1] * (like.dim() - 1)) for part in (self.lower, self.upper, self.rounding)]

    def _latent_nodes(self, mean: Tensor, stddev: Tensor) -> Tensor:
        return torch.addcmul(mean.unsqueeze(-1), stddev.unsqueeze(-1), self._residual_nodes())

    def _residual_nodes(self) -> Tensor:
        return self.residual(self._nodes.expand(self.lower.size(0), 1, -1))

    def _round_and_clamp(self, y: Tensor) -> Tensor:
        lower, upper, rounding = self.support(y)
        return torch.where(rounding > 0, (y + 0.5).floor_(), y).clamp(lower, upper)  # round would give -0.

    def _score(self, mean: Tensor, stddev: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normal score that gives y before rounding and clamping, and y's slope in it."""
        latent, warp_slope = self.warp.invert(y)
        score, residual_slope = self.residual.invert((latent - mean) / stddev)
        return score, warp_slope * stddev * residual_slope


def _in_lower_tail(below: Tensor, above: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mirror intervals of scores to where probabilities are precise. Return the sign, the upper end and the lower."""
    is_high = below + above > 0
    return torch.where(is_high, -1, 1), torch.where(is_high, -below, above), torch.where(is_high, -above, below)
