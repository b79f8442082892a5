"""Appends the events of a very large change over many small commits, ahead of the change itself.

Every read of a history stops at the run record's last event, so these events take effect only with
the commit that stores that record. Until then, the shard's `AHEAD_LOGS_KEY` table has the history's
committed length, to which the log is truncated if the change is lost.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from perdure.coordinator.cluster.shard import Shard
from perdure.coordinator.inbox import Inbox, InboxEntry
from perdure.coordinator.internal_messages import Input, TaskLost
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.coordinator.state.cache import CacheEntry
from perdure.shared.protocol import keys
from perdure.shared.protocol.messages import TaskReport
from perdure.shared.protocol.state import PendingTask
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import Commit, Store

FIRST_WRITE_AHEAD_FORMAT = 3  # a coordinator for an earlier format would not truncate the log
MAX_CHANGE_BYTES = 8 * 1024 * 1024  # the events of a larger change are written ahead
BYTES_PER_COMMIT = 1024 * 1024

type RoutedInput = tuple[str, Input, str | None]  # a sender, a message and its workflow id


@dataclass(slots=True)
class LargeChange:
    entry: CacheEntry
    shard: Shard
    history_key: str
    committed_length: int
    events: list[bytes]
    written_count: int = 0
    # These wait for the commit. Otherwise a task would hold a member's slot without being sent, and
    # a request would read outdated records.
    tasks: list[PendingTask] = field(default_factory=list)
    requests: list[InboxEntry] = field(default_factory=list)

    def stage_next_events(self, commit: Commit) -> None:
        start, size_bytes = self.written_count, 0
        while self.written_count < len(self.events) and size_bytes < BYTES_PER_COMMIT:
            size_bytes += len(self.events[self.written_count])
            self.written_count += 1
        key, length = self.history_key, self.committed_length
        commit.appends.append((key, length + start, self.events[start : self.written_count]))
        commit.puts.append((keys.AHEAD_LOGS_KEY, key, b"%d" % length))

    def omit_written_events(self, commit: Commit) -> None:
        """`commit` has all of the workflow's changes, which may include later events."""
        index = [key for key, _, _ in commit.appends].index(self.history_key)
        key, length, events = commit.appends.pop(index)
        if later_events := events[self.written_count :]:
            commit.appends.append((key, length + self.written_count, later_events))
        commit.removes.append((keys.AHEAD_LOGS_KEY, key))


@dataclass(slots=True)
class WriteAhead:
    reader: StoreReader
    shards: dict[int, Shard]
    dispatcher: Dispatcher
    inbox: Inbox
    request_batch: Callable[[], None]
    changes: dict[str, LargeChange] = field(default_factory=dict)  # by workflow id, oldest first

    def withhold_requests(self, inputs: list[RoutedInput]) -> list[RoutedInput]:
        """Returns the inputs that may be applied now."""
        passed = []
        for sender, message, workflow_id in inputs:
            change = self.changes.get(workflow_id or "")
            if change is None or isinstance(message, TaskReport | TaskLost):
                passed.append((sender, message, workflow_id))
            else:
                change.requests.append((sender, message))
        return passed

    async def select_changes(self) -> None:
        """Call it after a batch is applied, and before its tasks are dispatched."""
        cache, context = self.dispatcher.cache, self.dispatcher.cache.context
        if not (self.changes or context.size_bytes > MAX_CHANGE_BYTES):
            return
        self._remove_lost_changes()
        for entry in filter(_should_write_ahead, cache.touched_entries):
            state, run = entry.state, entry.state.run
            if state.workflow_id not in self.changes and await self._is_supported():
                key = keys.build_history_key(state.workflow_id, run.run_id)
                shard, events = self.shards[entry.shard_index], state.changes.events.copy()
                length = run.last_event_id - len(events)
                self.changes[state.workflow_id] = LargeChange(entry, shard, key, length, events)
        enqueued_tasks, context.enqueued_tasks = context.enqueued_tasks, []
        for workflow_id, task in enqueued_tasks:
            if change := self.changes.get(workflow_id):
                change.tasks.append(task)
            else:
                context.enqueued_tasks.append((workflow_id, task))

    def take_written_change(self) -> LargeChange | None:
        """Returns the oldest change once its events are written. The next commit must store it."""
        self._remove_lost_changes()
        change = next(iter(self.changes.values()), None)
        if change is None or change.written_count < len(change.events):
            return None
        self._release_change(change)
        return change

    async def _is_supported(self) -> bool:
        can_truncate = getattr(self.reader.store, "truncates_logs", False) is True
        return can_truncate and await self.reader.has_format(FIRST_WRITE_AHEAD_FORMAT)

    def _remove_lost_changes(self) -> None:
        """A change is lost if its workflow is quarantined, or its shard is dropped."""
        for change in [change for change in self.changes.values() if not change.entry.is_cached]:
            if change.written_count:
                change.shard.truncations[change.history_key] = change.committed_length
            change.tasks.clear()
            self._release_change(change)

    def _release_change(self, change: LargeChange) -> None:
        del self.changes[change.entry.state.workflow_id]
        for task in change.tasks:
            self.dispatcher.enqueue_task(change.entry, task, is_loaded=False)
        self.inbox.put_back(change.requests)
        self.request_batch()


def _should_write_ahead(entry: CacheEntry) -> bool:
    """Excludes a change for which a read of past runs or of an evicted backlog would wait."""
    changes = entry.state.changes
    if changes.closed_runs or changes.fields or entry.state.header.evicted_backlogs:
        return False
    return entry.is_cached and sum(map(len, changes.events)) > MAX_CHANGE_BYTES


async def load_truncations(store: Store, shards: list[Shard]) -> None:
    tables = await store.tables([(shard.index, keys.AHEAD_LOGS_KEY) for shard in shards])
    for shard, table in zip(shards, tables, strict=True):
        shard.truncations = {key: int(length) for key, length in table.items()}


def stage_truncations(shard: Shard, commit: Commit) -> None:
    commit.truncations, shard.truncations = list(shard.truncations.items()), {}
    commit.removes += [(keys.AHEAD_LOGS_KEY, key) for key, _ in commit.truncations]
