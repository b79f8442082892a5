"""An owned shard: its fence, and this coordinator's position in each of its indexes."""

from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from perdure.shared.protocol import requests
from perdure.shared.protocol.builds import rank_route
from perdure.shared.protocol.event_feed import FeedRange
from perdure.shared.protocol.state import EvictedBacklog
from perdure.shared.protocol.value_types import Route
from perdure.shared.store import Commit

NEVER_MS = 2**62


class Fence(Struct, array_like=True, frozen=True, gc=False):
    """Every commit compares and replaces it, so a writer that missed any commit is rejected."""

    owner: str = ""  # a coordinator's address, which is random; empty while the shard is free
    epoch: int = 0
    serial: int = 0
    extra_s: int = 0  # extends the lease before a long batch
    acquired_serial: int = 0  # the serial at which this owner acquired the shard
    tick: int = 0
    full_tick: int = -1


encode_fence = msgspec.msgpack.Encoder().encode


def decode_fence(encoded: bytes) -> Fence:
    return msgspec.msgpack.decode(encoded, type=Fence) if encoded else Fence()


@dataclass(slots=True)
class ShardClock:
    """The logical clock by which requests expire. The fence stores it, so it never rewinds."""

    tick: int = 0
    full_tick: int = -1  # the last tick at which a new run was rejected because the store was full
    pending_ticks: int = 0  # heartbeat intervals that the next commit adds to `tick`

    @property
    def oldest_valid_tick(self) -> int:
        return self.tick - requests.LIFETIME_TICKS

    def record_full_store(self) -> None:
        self.full_tick = self.tick


@dataclass(slots=True, eq=False)
class Shard:
    index: int
    fence: Fence
    stored_fence: bytes
    clock: ShardClock = field(default_factory=ShardClock)
    expiry_tick: int = -NEVER_MS  # a lower bound on the tick of the first entry in the expiry index
    expiry_cursor: bytes | None = None
    # Busy workflows are loaded one page per batch, from above this entry; None once all are loaded.
    busy_cursor: bytes | None = b""
    due_ms: int = 0  # the earliest deadline of a workflow that may not be in the cache
    due_cursor: bytes | None = None
    evicted_task_counts: dict[Route, int] = field(default_factory=dict)
    changed_count_routes: dict[Route, None] = field(default_factory=dict)  # not yet stored
    # For each route, a lower bound on the first entry of its evicted backlog index.
    first_evicted_entries: dict[Route, bytes] = field(default_factory=dict)
    feed: FeedRange | None = None
    feed_ticks: int = 0  # until the event feed is deleted, unless a watcher renews it
    # By history key, the committed length of each log that has the events of a lost change.
    truncations: dict[str, int] = field(default_factory=dict)

    def begin_commit(self, owner: str, extra_s: int = 0) -> Commit:
        """Advances the fence in memory. If the commit then fails, the shard must be dropped."""
        expected, last, clock = self.stored_fence, self.fence, self.clock
        clock.tick, clock.pending_ticks = clock.tick + clock.pending_ticks, 0
        lease = owner, last.epoch, last.serial + 1, extra_s, last.acquired_serial
        self.fence = Fence(*lease, clock.tick, clock.full_tick)
        self.stored_fence = encode_fence(self.fence)
        return Commit(self.index, expected, self.stored_fence)

    def count_tick(self) -> bool:
        """Returns whether the shard needs a commit, which an idle single coordinator omits."""
        clock, max_ticks = self.clock, max(1, requests.LIFETIME_TICKS // 10)
        clock.pending_ticks = min(clock.pending_ticks + 1, max_ticks)
        self.feed_ticks = max(self.feed_ticks - 1, 0)
        if self.feed and not self.feed_ticks:
            return True
        has_records = self.expiry_tick != NEVER_MS
        return clock.full_tick == clock.tick or (has_records and clock.pending_ticks == max_ticks)

    def count_evicted_backlog(self, backlog: EvictedBacklog, is_added: bool) -> None:
        route, counts = rank_route(backlog.route, backlog.ranking), self.evicted_task_counts
        self.changed_count_routes[route] = None
        counts[route] = counts.get(route, 0) + backlog.task_count * (1 if is_added else -1)
        if counts[route] <= 0:
            del counts[route]
            self.first_evicted_entries.pop(route, None)
        elif is_added:
            first_entry = self.first_evicted_entries.get(route, backlog.index_entry)
            self.first_evicted_entries[route] = min(first_entry, backlog.index_entry)
