"""What a fitted estimator predicts with.

Files name these modules, so a released one never changes what it computes: new behaviour is a new module.
"""

from .codes import is_code
from .columns import CALENDAR_LEVELS, Calendar, Column, Kind, Lookup, Select
from .curves import RisingCurve
from .departures import Departures
from .distribution import TargetDistribution, targets_last
from .links import CalibratedSoftmax, ProbitSoftmax
from .moments import ClassProbabilities, Linearised, RegressionMoments
from .noise import NoiseCurve, PowerNoise
from .observation import Moments, Observation
from .outcomes import Outcome
from .scaling import InputScaler, Radius, Scale
from .search import Bowl, OneHot
