"""Scans the store's indexes for workflows that are not in the cache and must be loaded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from perdure.coordinator.cluster.shard import NEVER_MS, Shard
from perdure.coordinator.internal_messages import ExpireRecord, IndexInput, LoadWorkflow
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.coordinator.matching.task_queues import TaskQueue
from perdure.shared.protocol import keys, requests
from perdure.shared.protocol.value_types import Route, Status
from perdure.shared.store import Scan, Store

MIN_PAGE_ENTRIES = 16  # per shard
TARGET_LOADED_TASKS = 512  # per read of an evicted backlog
MAX_STUCK_RETRIES = 256  # per shard; the other stuck runs are retried when their backoff ends
# While this many decision tasks wait for busy deciders, a page of due workflows is loaded only at
# this interval. Loaded faster, they would be evicted and loaded again before their decisions.
MIN_BACKLOG_TO_THROTTLE = 1_024
THROTTLED_SCAN_INTERVAL_MS = 100

type ScanJob = tuple[Scan, Callable[[list[bytes]], Iterable[IndexInput]]]


class IndexScanner:
    def __init__(self, store: Store, shards: dict[int, Shard], dispatcher: Dispatcher) -> None:
        self.retry_stuck = False
        self._store = store
        self._shards = shards
        self._dispatcher = dispatcher
        self._due_scan_ms = 0  # when the due index was last scanned
        self._ranked_queues: list[TaskQueue] = []
        self._loaded_batches: dict[Route, _LoadedBatch] = {}

    async def load_evicted_task_counts(self, shards: list[Shard]) -> None:
        table_keys = [(shard.index, keys.EVICTED_TASK_COUNTS_KEY) for shard in shards]
        for shard, table in zip(shards, await self._store.tables(table_keys), strict=True):
            for name, count in table.items():
                shard.evicted_task_counts[keys.decode_route(name)] = int(count)
        backlogs = [(shard, route) for shard in shards for route in shard.evicted_task_counts]
        scans = [Scan(s.index, keys.build_evicted_backlog_key(route), 1) for s, route in backlogs]
        for (shard, route), entries in zip(backlogs, await self._store.scan(scans), strict=True):
            shard.first_evicted_entries.update((route, entry) for entry in entries)

    def get_next_deadline_ms(self) -> int:
        due_ms = min([shard.due_ms for shard in self._shards.values()] or [NEVER_MS])
        resume_ms = self._due_scan_ms + THROTTLED_SCAN_INTERVAL_MS
        return resume_ms if due_ms < resume_ms and self._has_decision_backlog() else due_ms

    def needs_scan(self, now_ms: int) -> bool:
        lifetime_ticks = requests.LIFETIME_TICKS
        for shard in self._shards.values():
            if shard.due_ms <= now_ms and self.get_next_deadline_ms() <= now_ms:
                return True
            if (
                shard.expiry_tick + lifetime_ticks < shard.clock.tick
                or shard.busy_cursor is not None
            ):
                return True
            if shard.evicted_task_counts and self._list_routes_to_load(shard):
                return True
        return self.retry_stuck

    async def scan(self, now_ms: int, batch_size: int) -> list[IndexInput]:
        jobs: list[ScanJob] = []
        routes: list[Route] = []
        page_size = max(MIN_PAGE_ENTRIES, batch_size // max(1, len(self._shards)))
        if is_due := self.get_next_deadline_ms() <= now_ms:
            self._due_scan_ms = now_ms
        for index, shard in self._shards.items():
            if shard.busy_cursor is not None:
                scan = Scan(index, keys.BUSY_INDEX, page_size, shard.busy_cursor or None)
                jobs.append((scan, partial(_read_busy_page, shard, page_size)))
            if is_due and shard.due_ms <= now_ms:
                scan = Scan(index, keys.DUE_INDEX, page_size, shard.due_cursor)
                jobs.append((scan, partial(_read_due_page, shard, page_size, now_ms)))
            if shard.expiry_tick < shard.clock.oldest_valid_tick:
                scan = Scan(index, keys.EXPIRY_INDEX, page_size, shard.expiry_cursor)
                jobs.append((scan, partial(_read_expiry_page, shard, page_size)))
            if self.retry_stuck:
                scan = Scan(index, keys.build_status_index_key(Status.STUCK), MAX_STUCK_RETRIES)
                jobs.append((scan, _read_stuck_page))
            routes += self._list_routes_to_load(shard)
        self.retry_stuck = False
        pages = await self._store.scan([scan for scan, _ in jobs]) if jobs else []
        loads = [load for (_, read), page in zip(jobs, pages, strict=True) for load in read(page)]
        for route in dict.fromkeys(routes):
            loads += await self._scan_evicted_backlog(route)
        return loads

    def update_evicted_ranks(self) -> None:
        for queue in self._ranked_queues:
            queue.evicted_rank = None
        self._ranked_queues = []
        for shard in self._shards.values():
            for route, entry in shard.first_evicted_entries.items():
                queue = self._dispatcher.get_queue(route)
                rank = -keys.decode_backlog_entry(entry)[0]
                if queue.evicted_rank is None or rank < queue.evicted_rank:
                    queue.evicted_rank = rank
                    self._ranked_queues.append(queue)

    def _has_decision_backlog(self) -> bool:
        return any(
            route.kind == "decision" and queue.capacities
            for route, queue in self._dispatcher.queues.items()
            if len(queue.heap) >= MIN_BACKLOG_TO_THROTTLE
        )

    def _list_routes_to_load(self, shard: Shard) -> list[Route]:
        return [route for route in shard.evicted_task_counts if self._should_load(shard, route)]

    def _should_load(self, shard: Shard, route: Route) -> bool:
        queue = self._dispatcher.get_queue(route)
        first_entry = shard.first_evicted_entries.get(route)
        if first_entry is None or not self._dispatcher.get_capacities(queue):
            return False
        head, priority = queue.get_head(), keys.decode_backlog_entry(first_entry)[0]
        if head is None or priority > -head[0]:
            return True
        # Under sustained overload the queue never empties, so tasks are loaded as others leave it.
        last = self._loaded_batches.get(route)
        return priority == -head[0] and (last is None or last.queue is not queue or last.is_drained)

    async def _scan_evicted_backlog(self, route: Route) -> list[LoadWorkflow]:
        """Selects the first runs of the index. The last batch's tasks per run decide how many."""
        shards = [shard for shard in self._shards.values() if route in shard.evicted_task_counts]
        last, index_key = self._loaded_batches.get(route), keys.build_evicted_backlog_key(route)
        run_count = last.next_run_count if last else 4
        pages = await self._store.scan([Scan(s.index, index_key, run_count + 1) for s in shards])
        selected = dict.fromkeys(sorted(entry for page in pages for entry in page)[:run_count])
        for shard, page in zip(shards, pages, strict=True):
            shard.first_evicted_entries.pop(route, None)
            if next_entry := next((entry for entry in page if entry not in selected), None):
                shard.first_evicted_entries[route] = next_entry
        queue = self._dispatcher.get_queue(route)
        batch = _LoadedBatch(queue, len(selected), queue.loaded_count, queue.dispatched_count)
        self._loaded_batches[route] = batch
        return [LoadWorkflow(keys.decode_backlog_entry(entry)[2]) for entry in selected]


@dataclass(slots=True)
class _LoadedBatch:
    """The runs last loaded from a route's evicted backlog, and the queue's counters before that."""

    queue: TaskQueue
    run_count: int
    loaded_count: int
    dispatched_count: int

    @property
    def task_count(self) -> int:
        return max(self.run_count, self.queue.loaded_count - self.loaded_count, 1)

    @property
    def is_drained(self) -> bool:
        return self.queue.dispatched_count - self.dispatched_count >= self.task_count

    @property
    def next_run_count(self) -> int:
        target_run_count = TARGET_LOADED_TASKS * self.run_count // self.task_count
        return max(1, min(target_run_count, 4 * self.run_count))


def _read_busy_page(shard: Shard, limit: int, page: list[bytes]) -> list[LoadWorkflow]:
    shard.busy_cursor = page[-1] if len(page) == limit else None
    return [LoadWorkflow(entry.decode()) for entry in page]


def _read_due_page(shard: Shard, limit: int, now_ms: int, page: list[bytes]) -> list[LoadWorkflow]:
    loads: list[LoadWorkflow] = []
    shard.due_ms, shard.due_cursor = NEVER_MS, None
    for due_ms, workflow_id in map(keys.decode_due_entry, page):
        if due_ms > now_ms:
            shard.due_ms = due_ms
            return loads
        loads.append(LoadWorkflow(workflow_id))
    if len(page) == limit:
        shard.due_ms, shard.due_cursor = 0, page[-1]
    return loads


def _read_expiry_page(shard: Shard, limit: int, page: list[bytes]) -> list[ExpireRecord]:
    oldest_valid_tick = shard.clock.oldest_valid_tick
    entries = [ExpireRecord(*keys.decode_expiry_entry(entry)) for entry in page]
    expired = [entry for entry in entries if entry.tick < oldest_valid_tick]
    if len(expired) == limit:
        shard.expiry_cursor = page[-1]
        return expired
    shard.expiry_tick = entries[len(expired)].tick if len(entries) > len(expired) else NEVER_MS
    if expired or shard.expiry_cursor:  # the entries of a workflow whose rule raises will remain
        retry_tick = oldest_valid_tick + requests.LIFETIME_TICKS // 10
        shard.expiry_tick = min(shard.expiry_tick, retry_tick)
    shard.expiry_cursor = None
    return expired


def _read_stuck_page(page: list[bytes]) -> list[LoadWorkflow]:
    return [LoadWorkflow(keys.decode_run_entry(entry)[2], retry_stuck=True) for entry in page]
