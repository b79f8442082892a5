"""Liveness and readiness checks for the roles of one process."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.shared.messaging.member import Member
from perdure.shared.protocol import keys
from perdure.shared.protocol.value_types import Status
from perdure.shared.store import Scan, Store

if TYPE_CHECKING:
    from perdure.coordinator import Coordinator

TICK_INTERVAL_S = 1.0
MAX_BLOCKED_S = 60.0
MAX_STUCK_RUNS_PER_SHARD = 1_000

type Role = Member | Coordinator


async def count_stuck_runs(store: Store, shard_count: int) -> int:
    key = keys.build_status_index_key(Status.STUCK)
    scans = [Scan(shard, key, MAX_STUCK_RUNS_PER_SHARD) for shard in range(shard_count)]
    return sum(map(len, await store.scan(scans)))


class HealthMonitor:
    """Each check is thread-safe, and returns the reason for its failure or None."""

    def __init__(self, roles: Sequence[Role]) -> None:
        self._roles = roles
        self._loop = asyncio.get_running_loop()
        self._record_tick()

    def close(self) -> None:
        self._timer.cancel()

    def get_blocked_s(self) -> float:
        return max(0.0, self._loop.time() - self._ticked_at_s - TICK_INTERVAL_S)

    def check_liveness(self) -> str | None:
        """Ignores an outage of the store or the broker, because a restart would not end it."""
        # An activity may block a worker's event loop indefinitely.
        if any(isinstance(role, Member) and role.role == "worker" for role in self._roles):
            return None
        if (blocked_s := self.get_blocked_s()) > MAX_BLOCKED_S:
            return f"the event loop has been blocked for {blocked_s:.0f} s"
        return None

    def check_readiness(self) -> str | None:
        return self.check_liveness() or next(filter(None, map(self._check_role, self._roles)), None)

    def _check_role(self, role: Role) -> str | None:
        if not isinstance(role, Member):
            return None if role.healthy else "the coordinator cannot reach its store or its broker"
        if role.state != "serving":
            return f"the {role.role} is shutting down"
        # Measured at the last tick, because a blocked event loop receives no heartbeats.
        last_seen_s, timeout_s = role.coordinator_last_seen_s, role.runtime.timing.member_timeout_s
        if last_seen_s is None or self._ticked_at_s - last_seen_s > timeout_s:
            return f"the {role.role} has received no coordinator heartbeat for {timeout_s:g} s"
        return None

    def _record_tick(self) -> None:
        self._ticked_at_s = self._loop.time()
        self._timer = self._loop.call_later(TICK_INTERVAL_S, self._record_tick)
