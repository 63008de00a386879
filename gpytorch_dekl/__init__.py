"""Deep Ensemble Kernel Learning for GPyTorch.

An ensemble of small networks (:class:`MLPEnsemble`, :class:`Ensemble`) makes features, and a Gaussian sits on their
weights. :class:`DEKL` is the ready-made model, :func:`fit` trains it, and :func:`refine` then gives it honest error
bars. To build your own model, use :class:`DEKLKernel` in an ``ExactGP``, or with :class:`DEKLVariationalStrategy` in an
``ApproximateGP``.
"""

from .baselines import DeepEnsemble, EnsembleLogLikelihood
from .diagnostics import learner_correlation
from .inference import Scores, cross_fit, evaluate, fit_prior, load_refined, refine
from .kernels import DEKLKernel
from .learners import Ensemble, FourierFeatures, MixedFeatures, MLPEnsemble, NoveltyScorer, PeriodicFeatures
from .likelihoods import CategoricalLikelihood, CountLikelihood, HeteroscedasticGaussianLikelihood, LogisticLikelihood
from .models import DEKL, DEKLLayer, ExactLogEvidence, fit_fourier, log_evidence, merge, parameter_groups
from .training import History, fit
from .variational import DEKLVariationalStrategy, LowRankVariationalDistribution

__version__ = "0.4.0"

__all__ = [
    "DEKL",
    "CategoricalLikelihood",
    "CountLikelihood",
    "DEKLKernel",
    "DEKLLayer",
    "DEKLVariationalStrategy",
    "DeepEnsemble",
    "Ensemble",
    "EnsembleLogLikelihood",
    "ExactLogEvidence",
    "FourierFeatures",
    "HeteroscedasticGaussianLikelihood",
    "History",
    "LogisticLikelihood",
    "LowRankVariationalDistribution",
    "MLPEnsemble",
    "MixedFeatures",
    "NoveltyScorer",
    "PeriodicFeatures",
    "Scores",
    "cross_fit",
    "evaluate",
    "fit",
    "fit_fourier",
    "fit_prior",
    "learner_correlation",
    "load_refined",
    "log_evidence",
    "merge",
    "parameter_groups",
    "refine",
]
