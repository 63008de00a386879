"""The scores of every experiment, as the columns of its result file."""

import math

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.distributions import Categorical, Normal

from gpytorch_dekl import Scores

# The levels of the quantiles that are scored.
LEVELS = np.arange(1, 20) / 20
FORMATS = {"rmse": "{:.3g}", "nll": "{:.2f}", "coverage": "{:.1%}", "seconds": "{:.1f}"}
CLASS_FORMATS = {"accuracy": "{:.1%}", "nll": "{:.3f}", "calibration error": "{:.3f}"}


def in_own_units(scores: Scores, y_scale: Tensor | float = 1.0) -> dict[str, float]:
    """Return the RMSE and NLL in the target's own units (Appendix D), and the coverage of the 95% interval.

    Args:
        scores: The scores on the standardised targets.
        y_scale: What the targets were divided by.
    """
    return {"rmse": scores.rmse * float(y_scale), "nll": scores.nll + math.log(y_scale), "coverage": scores.coverage}


def regression_scores(mean: Tensor, variance: Tensor, y: Tensor, y_scale: Tensor | float = 1.0) -> dict[str, float]:
    """Return :func:`in_own_units` for Gaussian predictions. The variance includes the noise."""
    # A peer that diverges scores NaN, and does not end the benchmark.
    return in_own_units(Scores.of(Normal(mean, variance.sqrt(), validate_args=False), y), y_scale)


def class_scores(probabilities: Tensor, labels: Tensor, of_unseen: Tensor | None = None) -> dict[str, float]:
    """Return the accuracy, the log loss and the calibration error.

    With the probabilities for rows of unseen classes, add the AUROC with which the entropy tells those rows apart.
    """
    seen = Categorical(probabilities)
    scores = Scores.of(seen, labels)
    found = {"accuracy": scores.accuracy, "nll": scores.nll, "calibration error": scores.calibration_error}
    if of_unseen is not None:
        found["AUROC"] = auroc(seen.entropy().numpy(), Categorical(of_unseen).entropy().numpy())
    return found


def auroc(of_seen: np.ndarray, of_unseen: np.ndarray) -> float:
    """Return the chance that an unseen row scores higher than a seen one."""
    return roc_auc_score([False] * len(of_seen) + [True] * len(of_unseen), np.concatenate([of_seen, of_unseen]))


def rmse(mean: np.ndarray | float, y: np.ndarray) -> float:
    return float(np.sqrt(np.mean((mean - y) ** 2)))


def coverage(low: np.ndarray, high: np.ndarray, y: np.ndarray) -> float:
    """An interval includes its ends."""
    return float(np.mean((low <= y) & (y <= high)))


def crps(quantiles: np.ndarray, y: np.ndarray) -> float:
    """Return twice the mean pinball loss at ``LEVELS``."""
    errors = y[:, None] - quantiles
    return 2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def log_loss(probabilities: np.ndarray, y: np.ndarray) -> float:
    """Every class gets a probability of at least 1e-6, so that no single row decides the mean."""
    return class_scores(torch.tensor(probabilities.clip(1e-6)), torch.tensor(y))["nll"]


def geometric_mean(ratios: pd.DataFrame | pd.Series) -> pd.Series | float:
    return np.exp(np.log(ratios).mean())
