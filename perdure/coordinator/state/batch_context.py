"""The time and conditions that rules read during a batch, and the work that they request."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from perdure.coordinator.cluster.shard import ShardClock
from perdure.shared.builds.known_builds import KnownBuilds
from perdure.shared.protocol.messages import DecisionTask, QueryTask
from perdure.shared.protocol.requests import AwaitResult, Query
from perdure.shared.protocol.state import PendingTask, Run
from perdure.shared.protocol.value_types import Route
from perdure.shared.runtime import Runtime

# A batch stops applying inputs, and stops dispatching, once that phase has written this much.
MAX_BATCH_BYTES = 4 * 1024 * 1024


@dataclass(slots=True)
class BatchContext:
    runtime: Runtime
    list_live_builds: Callable[[Route], list[str]]  # the keys of the builds that serve a route
    now_ms: int = 0
    get_clock: Callable[[str], ShardClock] = lambda _: ShardClock()  # by workflow id
    # Reports could not arrive before this time, so an attempt does not time out for lack of one.
    reachable_since_ms: int = 0
    stall_range_ms: range = range(0)  # the last period in which a blocked loop delayed a deadline
    store_full_reason: str | None = None
    size_bytes: int = 0  # an estimate for the next commit
    # Closed runs, as close time, workflow id and run id. It holds none unless the store packs them.
    runs_to_pack: deque[tuple[int, str, str]] = field(default_factory=lambda: deque(maxlen=0))
    past_runs: dict[str, Run | None] = field(default_factory=dict)  # by the id of their request
    builds: KnownBuilds = field(default_factory=KnownBuilds)
    list_member_builds: Callable[[Route], dict[str, str]] = lambda _: {}  # by address

    enqueued_tasks: list[tuple[str, PendingTask]] = field(default_factory=list)  # with workflow id
    released_assignments: list[tuple[str, int]] = field(default_factory=list)  # member, nonce
    # Sent without waiting for a commit, each to its address.
    early_tasks: list[tuple[str, DecisionTask]] = field(default_factory=list)
    query_tasks: list[QueryTask] = field(default_factory=list)
    # Each with its sender.
    past_run_lookups: list[tuple[str, AwaitResult | Query]] = field(default_factory=list)

    def is_served(self, route: Route) -> bool:
        return bool(self.list_live_builds(route))
