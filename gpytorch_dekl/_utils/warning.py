"""Warnings that point at the user's own line, however deep in the library they arise."""

import inspect
import warnings

# Their decorators and wrappers stand between the user's call and ours.
_LIBRARIES = {__name__.partition(".")[0], "torch", "gpytorch", "linear_operator", "sklearn", "contextlib"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the innermost caller outside these libraries."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
