"""Plots of predictions, calibration, learner correlations and training. Each takes and returns matplotlib axes."""

from typing import Any

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal

from .inference import coverage_by_level
from .training import History

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gpytorch_dekl.plotting needs matplotlib. Run: pip install matplotlib") from error

__all__ = ["plot_calibration", "plot_correlation", "plot_history", "plot_prediction"]


@torch.no_grad()
def plot_prediction(
    x: Tensor,
    prediction: Distribution,
    *,
    model_variance: Tensor | None = None,
    level: float = 0.95,
    color: str = "C0",
    ax: Axes | None = None,
) -> Axes:
    """Draw a 1-D predictive mean, with a light band for all the uncertainty and a dark one for the model's share.

    Args:
        x: The inputs, ``(N,)`` or ``(N, 1)``, in any order and in the units to show.
        prediction: The Gaussian prediction with noise, ``likelihood(model(x))``.
        model_variance: The latent variance, ``model(x).variance``. Without it there is only the light band.
        level: The probability inside each band.
        color: The colour of the line and bands.
        ax: Where to draw. The default is the current axes.
    """
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, got {level}.")
    variances = {"with noise": prediction.variance} | ({} if model_variance is None else {"model": model_variance})
    x = x.squeeze(-1) if x.dim() == 2 else x
    if x.dim() != 1 or any(variance.shape != x.shape for variance in variances.values()):
        shapes = " and ".join(str(tuple(variance.shape)) for variance in variances.values())
        raise ValueError(f"plot_prediction takes one input and one output, but x is {tuple(x.shape)} for {shapes}.")

    ax = ax or pyplot.gca()
    x, order = x.cpu().sort()
    mean = prediction.mean.cpu()[order]
    ax.plot(x, mean, color=color, label="mean")
    for (name, variance), alpha in zip(variances.items(), (0.15, 0.4), strict=False):
        radius = torch.special.ndtri(x.new_tensor(0.5 + level / 2, dtype=torch.float64)) * variance.cpu()[order].sqrt()
        ax.fill_between(x, mean - radius, mean + radius, color=color, alpha=alpha, lw=0, label=f"{level:.0%}, {name}")
    return ax


@torch.no_grad()
def plot_calibration(
    prediction: Any,
    y: Any,
    *,
    num_bins: int = 10,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw observed against claimed probability. A curve below the diagonal is overconfident.

    For regression it is the coverage of central intervals. For classification it is the accuracy in groups of equal
    size, sorted by confidence.

    Args:
        prediction: ``likelihood(model(x))``: a Gaussian, a ``Bernoulli`` or a ``Categorical``. The leading dimension
            of samples in a ``Categorical`` is averaged. Or the result of a regressor's ``predict_distribution``.
        y: The observed targets.
        num_bins: The number of points on the curve.
        label: The curve's name in a legend.
        ax: Where to draw. The default is the current axes.
    """
    if num_bins < 1:
        raise ValueError(f"num_bins must be at least 1, got {num_bins}.")
    y = y if isinstance(y, Tensor) else torch.tensor(np.asarray(y))
    if isinstance(prediction, MultivariateNormal | Normal) or hasattr(prediction, "ppf"):
        claimed, observed = coverage_by_level(*_probabilities_below(prediction, y), num_bins)
        names = "Claimed coverage", "Observed coverage"
    elif isinstance(prediction, Bernoulli | Categorical):
        claimed, observed = _reliability(prediction, y, num_bins)
        names = "Confidence", "Accuracy"
    else:
        raise TypeError(f"prediction must be Gaussian, Bernoulli or Categorical, got {type(prediction).__name__}.")
    ax = ax or pyplot.gca()
    ax.axline((1, 1), slope=1, color="0.6", linestyle="--", linewidth=1)
    ax.plot(claimed.cpu(), observed.cpu(), marker="o", markersize=4, label=label)
    ax.set(xlabel=names[0], ylabel=names[1])
    return ax


def plot_correlation(correlation: Tensor, *, ax: Axes | None = None) -> Axes:
    """Draw the ``(H, H)`` result of :func:`~gpytorch_dekl.learner_correlation`, from -1 (blue) to 1 (red).

    Args:
        correlation: The matrix. Its entries are written out if H is at most 10.
        ax: Where to draw. The default is the current axes.
    """
    if correlation.dim() != 2 or correlation.size(0) != correlation.size(1):
        raise ValueError(
            f"correlation must be one (H, H) matrix, got shape {tuple(correlation.shape)}. Index the batch."
        )
    ax = ax or pyplot.gca()
    ax.imshow(correlation.detach().cpu().numpy(), vmin=-1, vmax=1, cmap="RdBu_r")
    ax.set(xlabel="Learner", ylabel="Learner")
    if len(correlation) <= 10:
        ax.set(xticks=range(len(correlation)), yticks=range(len(correlation)))
        for row, values in enumerate(correlation.tolist()):
            for column, value in enumerate(values):
                color = "white" if abs(value) > 0.6 else "black"
                ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=color, fontsize="x-small")
    return ax


def plot_history(history: History, *, ax: Axes | None = None) -> Axes:
    """Draw the losses of a fit, with a line per model in a batch and a dot at each restored epoch.

    Args:
        history: The result of :func:`~gpytorch_dekl.fit`.
        ax: Where to draw. The default is the current axes.
    """
    if not len(history):
        raise ValueError("The history has 0 epochs, so there is nothing to draw.")
    ax = ax or pyplot.gca()
    ax.plot(history.train_loss.reshape(len(history), -1), color="C0")[0].set_label("training objective")
    if history.validation_loss is not None and history.best_epoch is not None:
        losses = history.validation_loss.reshape(len(history), -1)
        ax.plot(losses, color="C1")[0].set_label("validation NLL")
        best = history.best_epoch.flatten().expand(losses.size(1))
        ax.scatter(best, losses[best, range(len(best))], color="black", zorder=3, label="restored")
    ax.set(xlabel="Epoch", ylabel="Loss per row")
    ax.legend()
    return ax


def _probabilities_below(prediction: Any, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return P(Y < y) and P(Y ≤ y)."""
    if hasattr(prediction, "ppf"):  # It has SciPy's methods, as a regressor's distribution does.
        values = _as_targets(y, torch.Size(prediction.mean().shape)).double().cpu().numpy()
        return torch.tensor(prediction.cdf(np.nextafter(values, -np.inf))), torch.tensor(prediction.cdf(values))
    y = _as_targets(y, prediction.mean.shape).to(prediction.mean.device)
    below = torch.special.ndtr((y - prediction.mean) / prediction.variance.sqrt())
    return below, below


def _reliability(prediction: Bernoulli | Categorical, y: Tensor, num_bins: int) -> tuple[Tensor, Tensor]:
    probs = prediction.probs
    if isinstance(prediction, Bernoulli):
        probs = torch.stack([1 - probs, probs], dim=-1)
    elif probs.dim() > 2:
        probs = probs.mean(0)
    confidence, predicted = probs.max(-1)
    table = torch.stack([confidence, predicted == _as_targets(y, predicted.shape)], dim=-1).flatten(0, -2)
    groups = table[table[:, 0].argsort()].tensor_split(min(num_bins, len(table)))
    claimed, observed = torch.stack([group.mean(0) for group in groups]).unbind(-1)
    return claimed, observed


def _as_targets(y: Tensor, shape: torch.Size) -> Tensor:
    if y.shape not in (shape, (*shape, 1)):
        raise ValueError(f"y must have the prediction's shape {tuple(shape)}, got {tuple(y.shape)}.")
    if not y.isfinite().all():
        raise ValueError(f"y holds NaN or infinity at row {(~y.isfinite()).nonzero()[0, 0].item()}. Drop such rows.")
    return y.reshape(shape)
