"""The parts that a surrogate's file can name."""

from .._files import parts
from ..sklearn import TableNetwork
from ._legacy import Radius
from ._search_prior import Bowl
from ._space import OneHot


class SearchNetwork(TableNetwork):
    """A stored network that may hold the parts of a search, beside those of an estimator's ``model_``."""

    kinds = TableNetwork.kinds | {"one_hot": parts.Kind(OneHot), "bowl": parts.Kind(Bowl), "radius": parts.Kind(Radius)}
