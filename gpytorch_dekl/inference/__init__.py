"""What follows training: a posterior over richer features, calibrated on rows that were held out."""

from ._refine import refine

__all__ = ["refine"]
