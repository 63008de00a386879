"""Ready-made DEKL models, and functions of them."""

from ._dekl import DEKL
from ._exact import log_evidence
from ._groups import parameter_groups
from ._layer import DEKLLayer

__all__ = ["DEKL", "DEKLLayer", "log_evidence", "parameter_groups"]
