"""`open_lanes`: bulk writes on supervised connections outside the pool."""

from .lanes import Lanes, LaneStatistics, open_lanes
from .sharding import Key
