"""The nursery, its workers, and the queue in which requests wait for them."""

from .after import check_out_after
from .caller import Agent, Caller, Site, act_for, call_site
from .checkout import Checkout
from .connection import LoginHooks
from .dedicated import (
    ask_primary,
    find_sharing,
    leave_clean,
    on_a_primary,
    process_id,
    require_dedicated,
)
from .holders import Holder
from .statistics import PoolStatistics, ServerStatistics
from .supervisor import Supervisor
from .telemetry import Telemetry, TransactionObserver
from .turns import Turns
