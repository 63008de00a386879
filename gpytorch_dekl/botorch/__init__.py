"""DEKL as a BoTorch model. This needs the extra ``botorch``."""

from contextlib import suppress
from importlib.util import find_spec

if find_spec("botorch") is None:
    raise ImportError('gpytorch_dekl.botorch needs BoTorch. Install it with: pip install "gpytorch-dekl[botorch]"')

from . import _paths  # Registers the surrogate with BoTorch's pathwise sampling.
from ._fit import fit_surrogate
from ._single_task import SingleTaskDEKL
from ._surrogate import DEKLSurrogate

with suppress(ImportError):  # Ax is optional. It must know the class before it loads a saved client.
    from . import _ax

__all__ = ["DEKLSurrogate", "SingleTaskDEKL", "fit_surrogate"]
