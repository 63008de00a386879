"""Inference over the weights of the features (sections 2.1 to 2.3).

``__all__`` is the public part. The other names are for the rest of the package.
"""

from ._families import BlockVariationalDistribution, LowRankVariationalDistribution, as_family, read_weights
from ._interface import (
    adopt_saved_family,
    can_widen,
    family_of,
    is_untrained,
    layout_of,
    offset_and_features,
    posterior_and_kl,
    posterior_weights,
    prior_weights,
    strategy_with,
    widen,
    with_weights,
)
from ._strategy import DEKLVariationalStrategy, MultiOutputStrategy, WeightPrior
from ._streams import Stream
from ._two_passes import streamed_evidence

__all__ = ["DEKLVariationalStrategy", "LowRankVariationalDistribution"]
