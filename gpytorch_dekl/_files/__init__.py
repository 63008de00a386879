"""Files of fitted functions. Nothing here knows how they were fitted, or any part that only an adapter needs."""

from . import archive, parts
from .networks import StoredNetwork, as_bytes, from_bytes
from .states import take
