"""The one training loop, the one calibration, and ``fit``, which serves GPyTorch's objectives with them."""

from ._calibration import Calibration, HeldOut, calibrate
from ._fit import fit
from ._history import History
from ._holdout import FitRecord
from ._loop import Loop
from ._steps import Stepper
from ._targets import latents_of, open_rows

__all__ = ["History", "fit"]
