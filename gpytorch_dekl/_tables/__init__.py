"""What a fitted estimator predicts with.

Files name these modules, so a released one never changes what it computes: new behaviour is a new module.
"""

from .codes import is_code
from .columns import CALENDAR_LEVELS, Calendar, Column, Indicators, Kind, Lookup, Select
from .curves import RisingCurve
from .departures import Departures
from .distribution import TargetDistribution, targets_last
from .levels import Level, level_codes
from .links import BaseRateSoftmax, NoveltySoftmax, ProbitSoftmax, Softmax
from .masses import FarMasses
from .moments import ClassProbabilities, Linearised, RegressionMoments
from .observation import Moments, ObservationModel
from .outcomes import Outcome
from .scaling import Clamp, Excess, InputScaler, Radius
from .search import Bowl, OneHot
