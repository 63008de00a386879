"""Feature networks: modules that map ``(..., N, D)`` to ``(..., N, F)``."""

from ._affine import Affine, Scale
from ._concatenated import Concatenated
from ._ensemble import Ensemble
from ._folded import FoldedTangent
from ._fourier import FourierFeatures
from ._hooks import Call, Layer, grad_outputs_at, hooked, listening, recording, set_recording_hook, weight_of
from ._mixed import MixedFeatures
from ._mlp import MLPEnsemble
from ._mlp import _StackedLinear as StackedLinear
from ._novelty import NoveltyScorer, cluster_means
from ._periodic import PeriodicFeatures
from ._projection import projection_for
from ._remoteness import Remoteness
from ._sharded import ShardedEnsemble, own_state, sharded_ensembles, whole_state
from ._tangent import LayerBases, Tangent, outside_inference_mode
from ._traced import RowTraced

__all__ = ["Ensemble", "FourierFeatures", "MLPEnsemble", "MixedFeatures", "NoveltyScorer", "PeriodicFeatures"]
