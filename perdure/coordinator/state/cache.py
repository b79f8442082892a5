"""The states in memory: a size-bounded LRU cache, with a timer for each one's next deadline."""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush

from msgspec import Raw

from perdure.coordinator.state.batch_context import BatchContext
from perdure.coordinator.state.mutable_state import MutableState, Waiter, filter_live_waiters
from perdure.shared.protocol.state import QueuedUpdate

DEFAULT_CAPACITY = 150_000  # weights are in units of about one kilobyte
BASE_WEIGHT = 4
QUEUED_TASK_WEIGHT = 3  # beyond any item's: its queue entry, and its share of a decision and commit


@dataclass(slots=True, eq=False)
class CacheEntry:
    state: MutableState
    shard_index: int
    table_key: str
    is_cached: bool = True  # False after eviction, when task queues may still refer to it
    is_touched: bool = False  # it is part of the current batch
    timer_ms: int = 0
    weight: int = 0
    # Where each item is stored, by key: inline in the header, or in its own table field.
    inline_items: dict[int, Raw] = field(default_factory=dict)
    field_sizes: dict[int, int] = field(default_factory=dict)
    field_bytes: int = 0

    @property
    def is_pinned(self) -> bool:
        state = self.state
        has_updates = state.updates and any(
            state.find_item(QueuedUpdate, update_id) is None for update_id in state.updates
        )
        has_requests = has_updates or state.queries or state.deferred_inputs
        return bool(state.assigned_count or state.outbox.entries or has_requests)


class MutableStateCache:
    def __init__(self, context: BatchContext, capacity: int) -> None:
        self.context = context
        self.capacity = capacity
        self.weight = 0
        self.entries: OrderedDict[str, CacheEntry] = OrderedDict()  # least recently used first
        self.entries_with_outbox: dict[str, CacheEntry] = {}
        self.touched_entries: list[CacheEntry] = []
        self._timer_heap: list[tuple[int, str]] = []  # includes stale entries
        self._evicted_waiters: dict[str, dict[str, Waiter]] = {}

    def add(self, entry: CacheEntry) -> None:
        state = entry.state
        self.entries[state.workflow_id] = entry
        if self._evicted_waiters:
            state.waiters = self._evicted_waiters.pop(state.workflow_id, state.waiters)
        if state.deadline_heap:
            self._set_timer(entry)

    def touch_entry(self, entry: CacheEntry) -> None:
        """Includes the entry in a commit. Call it before applying any rule."""
        if not entry.is_touched:
            entry.is_touched = True
            self.touched_entries.append(entry)

    def take_touched_entries(self) -> list[CacheEntry]:
        """Ends a batch. Returns the entries that it touched, except those that were evicted."""
        entries, self.touched_entries = [e for e in self.touched_entries if e.is_cached], []
        for entry in entries:
            entry.is_touched = False
            if entry.state.deadline_heap:
                self._set_timer(entry)
        return entries

    def update_after_staging(self, entry: CacheEntry) -> None:
        state = entry.state
        self.entries.move_to_end(state.workflow_id)
        size_bytes = state.recent_event_bytes + state.activity_input_bytes + entry.field_bytes
        # Without the cap, one very large run would be evicted and reloaded for every input.
        content_weight = (
            len(state.items) + QUEUED_TASK_WEIGHT * state.queued_count + size_bytes // 1_024
        )
        weight = BASE_WEIGHT + min(content_weight, self.capacity // 8)
        self.weight += weight - entry.weight
        entry.weight = weight
        if state.outbox.entries:
            self.entries_with_outbox[state.workflow_id] = entry
        elif self.entries_with_outbox:
            self.entries_with_outbox.pop(state.workflow_id, None)

    def get_next_deadline_ms(self) -> int | None:
        while self._timer_heap:
            timer_ms, workflow_id = self._timer_heap[0]
            entry = self.entries.get(workflow_id)
            if entry is None or entry.timer_ms != timer_ms:
                heappop(self._timer_heap)
                continue
            item = entry.state.find_next_due_item()
            if item is not None and item.due_ms <= timer_ms:
                return timer_ms
            self._set_timer(self._pop_timer())
        return None

    def pop_due_entry(self) -> CacheEntry | None:
        due_ms = self.get_next_deadline_ms()
        return None if due_ms is None or due_ms > self.context.now_ms else self._pop_timer()

    def select_victims(self, limit: int, retained_ids: Container[str]) -> list[CacheEntry]:
        """Returns least recently used entries to evict, examining at most `limit` entries."""
        excess_weight = self.weight - self.capacity
        victims: list[CacheEntry] = []
        skipped_ids: list[str] = []
        for workflow_id, entry in self.entries.items():
            if excess_weight <= 0 or len(victims) + len(skipped_ids) >= limit:
                break
            if entry.is_pinned or workflow_id in retained_ids:
                skipped_ids.append(workflow_id)
            else:
                victims.append(entry)
                excess_weight -= entry.weight
        for workflow_id in skipped_ids:
            self.entries.move_to_end(workflow_id)
        return victims

    def evict(self, entry: CacheEntry) -> None:
        state = entry.state
        entry.is_cached = False
        del self.entries[state.workflow_id]
        self.entries_with_outbox.pop(state.workflow_id, None)
        self.weight -= entry.weight
        if state.waiters:
            self._evicted_waiters[state.workflow_id] = state.waiters

    def expire_waiters(self) -> None:
        self._evicted_waiters = {
            workflow_id: live_waiters
            for workflow_id, waiters in self._evicted_waiters.items()
            if (live_waiters := filter_live_waiters(waiters, self.context.now_ms))
        }

    def _set_timer(self, entry: CacheEntry) -> None:
        item = entry.state.find_next_due_item()
        if item is None or 0 < entry.timer_ms <= item.due_ms:
            return
        entry.timer_ms = item.due_ms
        heappush(self._timer_heap, (item.due_ms, entry.state.workflow_id))
        if len(self._timer_heap) > 2 * len(self.entries) + 1_024:
            self._timer_heap = [(e.timer_ms, key) for key, e in self.entries.items() if e.timer_ms]
            heapify(self._timer_heap)

    def _pop_timer(self) -> CacheEntry:
        entry = self.entries[heappop(self._timer_heap)[1]]
        entry.timer_ms = 0
        return entry
