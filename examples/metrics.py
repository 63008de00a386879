"""The library's scores, as the columns of the result files."""

import math

from torch import Tensor
from torch.distributions import Normal

from gpytorch_dekl import Scores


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


def class_columns(scores: Scores) -> dict[str, float]:
    """Return the accuracy, the log loss and the calibration error."""
    return {"accuracy": scores.accuracy, "nll": scores.nll, "calibration error": scores.calibration_error}
