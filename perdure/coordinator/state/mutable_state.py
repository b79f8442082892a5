"""One workflow's state in memory, and its changes since the last commit.

Rules read its fields, but change them only through its methods and the `*_transitions` modules.
Those record each change, so that a commit writes only what changed.
"""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import NamedTuple, cast

from msgspec import Raw
from msgspec.structs import replace

from perdure.coordinator.cluster.shard import ShardClock
from perdure.coordinator.state.batch_context import BatchContext
from perdure.coordinator.state.item_ids import (
    AWAITED_ATTEMPT_ID,
    RUN_PERMIT_ID,
    ItemId,
    ItemLookupKey,
    list_lookup_keys,
)
from perdure.coordinator.state.outbox import Outbox
from perdure.coordinator.state.pending_changes import PendingChanges
from perdure.coordinator.state.semantics import get_semantics
from perdure.shared.builds.gap_analysis import build_ranking
from perdure.shared.protocol import events, keys, value_types
from perdure.shared.protocol import state as records
from perdure.shared.protocol.builds import CompatibilityResult, rank_route
from perdure.shared.protocol.messages import AnyMessage
from perdure.shared.protocol.requests import AnyRequest, Query, Reply, Update
from perdure.shared.protocol.search_indexes import build_retrying_entry
from perdure.shared.protocol.state import AnyItem, PendingItem, PendingTask, Run
from perdure.shared.protocol.value_types import Outcome, Route, Status, TaskToken

NO_RUN = Run("", "", value_types.RunSpec(""), 0, "", Status.TERMINATED)
# Beyond this size, a decider reads new events from the store instead of receiving them in its task.
MAX_RECENT_EVENT_BYTES = 3 * 1024 * 1024
# A caller that is still waiting resends its request well within this time.
WAITER_TIMEOUT_MS = 180_000

type AnyTask = records.OpenDecision | records.OpenActivity


class Waiter(NamedTuple):
    address: str
    requested_ms: int
    update_id: str | None = None  # None if it waits for the run


class MutableState:
    # CPython stores at most 30 attributes inline. With more, each access is a dict lookup.
    __slots__ = (
        *("workflow_id", "context", "header", "items", "changes", "committed_event_id"),
        *("must_commit_first", "decision_task", "outbox", "deadline_heap", "queued_count"),
        *("assigned_count", "activity_input_bytes", "_item_index", "_shadowed_items", "waiters"),
        *("updates", "dispatched_updates", "queries", "deferred_inputs", "run", "semantics"),
        *("exists", "is_open", "outcome", "recent_events", "recent_event_bytes", "queue_override"),
        *("decision_route", "is_applying_decisions", "needs_decision_task"),
    )

    def __init__(self, workflow_id: str, context: BatchContext, header: records.Header) -> None:
        self.workflow_id = workflow_id
        self.context = context
        self.header = header
        self.items: dict[int, AnyItem] = {}
        self.changes = PendingChanges()
        self.set_run(header.run)
        self.committed_event_id = self.run.last_event_id
        self.must_commit_first = False  # no decider is sent uncommitted events

        # Derived from `items`.
        self.decision_task: records.OpenDecision | None = None
        self.outbox = Outbox(workflow_id)
        self.deadline_heap: list[tuple[int, int]] = []  # due_ms and key; includes stale entries
        self.queued_count = 0
        self.assigned_count = 0
        self.activity_input_bytes = 0
        self._item_index: dict[ItemLookupKey, AnyItem] = {}
        # Items whose id an older item also has, such as two children with one workflow id.
        self._shadowed_items: dict[ItemLookupKey, dict[int, AnyItem]] = {}

        # Requests that are not stored, because their senders resend them until they get a reply.
        self.waiters: dict[str, Waiter] = {}
        self.updates: dict[str, Update] = {}  # not yet accepted or rejected
        self.dispatched_updates: tuple[Update, ...] = ()
        self.queries: dict[str, tuple[str, Query, int]] = {}  # with sender and required event id
        self.deferred_inputs: list[tuple[str, AnyMessage]] = []

    @property
    def clock(self) -> ShardClock:
        return self.context.get_clock(self.workflow_id)

    @property
    def may_have_saved_replies(self) -> bool:
        return self.exists or bool(self.header.past_run_count or self.header.last_expiry_entry)

    def set_run(self, run: Run | None) -> None:
        """Replaces the current run, and resets what is derived from it."""
        self.header.run, self.run = run, run or NO_RUN
        self.semantics = get_semantics(self.run.workflow)
        self._update_decision_route()
        self.exists = run is not None
        self.is_open = self.run.status in value_types.OPEN_STATUSES
        self.outcome: Outcome | None = None
        self.committed_event_id = 0
        self.recent_events: list[Raw] = []  # a suffix of the history
        self.recent_event_bytes = 0
        # While a task's decisions are applied, the next task is requested instead of scheduled.
        self.is_applying_decisions = self.needs_decision_task = False

    def _update_decision_route(self) -> None:
        self.queue_override = self.semantics.get_queue_override(self.run)
        self.decision_route = self.run.get_route()

    # Pending items

    def allocate_key(self) -> int:
        """Returns a key for an item that may outlive the run, and so cannot use an event id."""
        self.header.last_serial -= 1
        return self.header.last_serial

    def mark_changed(self, item: PendingItem) -> None:
        """For the other modules of this package. Rules never call it."""
        self.changes.item_keys[item.key] = None

    def add_item(self, item: AnyItem) -> None:
        self._insert_item(item)
        self.changes.item_keys[item.key] = None

    def restore_item(self, item: AnyItem) -> None:
        """Adds an item that was read from the store."""
        self._insert_item(item)
        if isinstance(item, (PendingTask, records.AbandonedAttempt)) and item.member:
            self.assigned_count += 1
        elif isinstance(item, PendingTask) and item.queued_ms:
            self.queued_count += 1

    def _insert_item(self, item: AnyItem) -> None:
        self.items[item.key] = item
        if type(item) is records.OpenDecision:
            self.decision_task = item
        elif type(item) is records.OutboxEntry:
            self.outbox.add(item)
        else:
            if type(item) is records.OpenActivity:
                self.activity_input_bytes += len(item.scheduled_event.input or "")
            elif type(item) is records.QueuedUpdate:
                self.updates[item.update.request_id] = item.update
            for lookup_key in list_lookup_keys(item):
                if self._item_index.setdefault(lookup_key, item) is not item:
                    self._shadowed_items.setdefault(lookup_key, {})[item.key] = item
        if item.due_ms:
            heappush(self.deadline_heap, (item.due_ms, item.key))

    def remove_item(self, item: AnyItem) -> None:
        del self.items[item.key]
        self.changes.item_keys[item.key] = None
        if type(item) is records.OpenDecision:
            self.decision_task = None
        elif type(item) is records.OutboxEntry:
            self.outbox.remove(item)
        else:
            if type(item) is records.OpenActivity:
                self.activity_input_bytes -= len(item.scheduled_event.input or "")
                if item.latest_failure:
                    self.changes.index_entries[build_retrying_entry(self.run, item.key)] = False
            for lookup_key in list_lookup_keys(item):
                shadowed = self._shadowed_items.get(lookup_key) if self._shadowed_items else None
                if shadowed is None:
                    del self._item_index[lookup_key]
                    continue
                if shadowed.pop(item.key, None) is None:
                    self._item_index[lookup_key] = shadowed.pop(next(iter(shadowed)))
                if not shadowed:
                    del self._shadowed_items[lookup_key]

    def find_item[T: PendingItem](self, cls: type[T], item_id: ItemId) -> T | None:
        """Returns the oldest item of type `cls` that decisions or messages call `item_id`."""
        item = self._item_index.get((cls, item_id))
        return item if type(item) is cls else None

    def has_awaited_attempts(self) -> bool:
        """Whether a stopped attempt, which the next attempt or run must follow, may still run."""
        return (records.AbandonedAttempt, AWAITED_ATTEMPT_ID) in self._item_index

    def get_run_permit(self) -> records.RunPermit | None:
        return self.find_item(records.RunPermit, RUN_PERMIT_ID) if self.run.workflow.limit else None

    def can_start_tasks(self) -> bool:
        """False while the run is paused, or waits for the permit of its limit."""
        permit = self.get_run_permit()
        return self.run.status is not Status.PAUSED and (permit is None or permit.granted)

    def set_deadline(self, item: PendingItem, due_ms: int) -> None:
        if item.due_ms == due_ms:
            return
        self.changes.item_keys[item.key] = None
        item.due_ms = due_ms
        if len(self.deadline_heap) > 2 * len(self.items) + 16:
            self.deadline_heap = [(i.due_ms, i.key) for i in self.items.values() if i.due_ms]
            heapify(self.deadline_heap)
        elif due_ms:
            heappush(self.deadline_heap, (due_ms, item.key))

    def find_next_due_item(self) -> AnyItem | None:
        while self.deadline_heap:
            due_ms, key = self.deadline_heap[0]
            item = self.items.get(key)
            if item is not None and item.due_ms == due_ms:
                return item
            heappop(self.deadline_heap)
        return None

    def set_child_started(self, child: records.OpenChild, run_id: str, event_id: int) -> None:
        child.run_id, child.started_event_id = run_id, event_id
        self.mark_changed(child)

    def add_reusable_result(self, call_hash: str, event: events.AnyEvent) -> None:
        if result := self.find_item(records.ReusableResult, call_hash):
            result.closing_events.append(event)
            self.mark_changed(result)
        else:
            self.add_item(records.ReusableResult(self.allocate_key(), 0, call_hash, [event]))

    def take_reusable_result(self, call_hash: str) -> events.AnyEvent | None:
        result = self.find_item(records.ReusableResult, call_hash)
        if result is None:
            return None
        self.mark_changed(result)
        if len(result.closing_events) == 1:
            self.remove_item(result)
        return result.closing_events.pop(0)

    # Decision tasks and activity tasks

    def get_route(self, task: PendingTask) -> Route:
        return self.decision_route if task.key == records.DECISION_KEY else self.run.get_route(task)

    def get_queue_route(self, task: PendingTask) -> Route:
        """Returns the task's route, ranked if some builds should not get the task."""
        route, build_results = self.get_route(task), cast(AnyTask, task).build_results
        return rank_route(route, build_ranking(build_results)) if build_results else route

    def set_build_results(
        self, task: AnyTask, build_results: tuple[CompatibilityResult, ...]
    ) -> None:
        task.build_results = build_results
        self.mark_changed(task)

    def get_priority(self, task: PendingTask) -> int:
        if type(task) is records.OpenActivity:
            return task.scheduled_event.activity.priority
        return self.run.workflow.priority

    def enqueue_task(self, task: PendingTask) -> None:
        """Does nothing unless `can_start_tasks`. Such tasks are enqueued when that changes."""
        if not task.queued_ms and self.can_start_tasks():
            self.changes.item_keys[task.key] = None
            task.queued_ms = self.context.now_ms
            self.queued_count += 1
            self.context.enqueued_tasks.append((self.workflow_id, task))

    def assign_task(self, task: PendingTask, member: str) -> TaskToken:
        self.changes.item_keys[task.key] = None
        task.nonce = self.context.runtime.generate_nonce()
        task.member, task.dispatched_ms, task.queued_ms = member, self.context.now_ms, 0
        self.queued_count -= 1
        self.assigned_count += 1
        return TaskToken(self.workflow_id, task.key, task.nonce)

    def release_member(self, task: PendingTask | records.AbandonedAttempt) -> None:
        """Frees the member's slot. The task token remains valid."""
        if task.member:
            self.changes.item_keys[task.key] = None
            self.context.released_assignments.append((task.member, task.nonce))
            task.member = ""
            self.assigned_count -= 1

    def withdraw_task(self, task: PendingTask) -> None:
        """Removes the task from its queue or its member, and invalidates its task token."""
        self.changes.item_keys[task.key] = None
        if task.queued_ms:
            task.queued_ms = 0
            self.queued_count -= 1
        self.release_member(task)
        task.nonce = task.claim_id = 0

    def add_crash_count(self, task: PendingTask, count: int) -> None:
        task.crash_count += count
        self.mark_changed(task)

    # History

    def add_event[E: events.AnyEvent, *Fields](
        self, cls: Callable[[int, int, *Fields], E], *fields: *Fields
    ) -> E:
        """Appends an event of type `cls`. `fields` are its fields after `id` and `time_ms`."""
        arguments = self.allocate_event_header(self.context.now_ms) + fields
        event = cls(*arguments)
        self.append_event(event)
        return event

    def allocate_event_header(self, time_ms: int) -> tuple[int, int]:
        """Returns the next event's id and time. Event times never decrease, even if clocks do."""
        task, run = self.decision_task, self.run
        if task is not None and task.started_event_id > run.last_event_id:
            # A speculative task reserved the next two ids, so its events must be written first.
            event_id, started_ms = task.scheduled_event_id, task.started_ms
            self.append_event(events.DecisionTaskScheduled(event_id, started_ms))
            self.append_event(events.DecisionTaskStarted(event_id + 1, started_ms, event_id))
        return run.last_event_id + 1, time_ms if time_ms > run.last_event_ms else run.last_event_ms

    def append_event(self, event: events.AnyEvent) -> None:
        encoded, run = events.encode_event(event), self.run
        self.changes.events.append(encoded)
        run.last_event_id, run.last_event_ms = event.id, event.time_ms
        if run.swf is not None:
            self.semantics.apply_event(run, event)
            self._update_decision_route()
        size_bytes = len(encoded)
        run.history_bytes += size_bytes
        self.context.size_bytes += size_bytes
        self.recent_event_bytes += size_bytes
        if self.recent_event_bytes > MAX_RECENT_EVENT_BYTES:
            self.recent_events, self.recent_event_bytes = [], 0
        else:
            self.recent_events.append(Raw(encoded))

    def get_events_after(self, event_id: int) -> list[Raw] | None:
        """Returns None if some of them are not in memory."""
        start = len(self.recent_events) - (self.run.last_event_id - event_id)
        return self.recent_events[start:] if start >= 0 else None

    def flush_events(self) -> None:
        """Assigns the uncommitted events to the current run, before a commit or a new run."""
        if new_events := self.changes.events:
            previous_length = self.run.last_event_id - len(new_events)
            self.changes.appends.append((self.run.run_id, previous_length, new_events))
            self.changes.events = []

    def record_commit(self, changes: PendingChanges) -> None:
        for run_id, previous_length, new_events in changes.appends:
            if run_id == self.run.run_id:
                self.committed_event_id = previous_length + len(new_events)

    def require_commit_first(self) -> None:
        """Until a decision has seen every event, decision tasks wait for their commit."""
        self.must_commit_first = True

    # Messages, which are sent after the commit

    def send(self, address: str, message: AnyMessage) -> None:
        self.changes.messages.append((address, message))

    def acknowledge_result(self, member: str, nonce: int) -> None:
        self.changes.result_acks.append((member, nonce))

    def enqueue_request(self, request: AnyRequest) -> None:
        """Adds to the outbox a request whose reply causes no event."""
        self.add_item(records.OutboxEntry(self.allocate_key(), 0, request))

    def save_reply(
        self, reply: Reply, record_id: str = "", *, expires: bool = True, extra_ticks: int = 0
    ) -> Reply:
        """Stores a deduplication record, so that a duplicate request gets the same reply."""
        record_id, tick = (
            record_id or reply.request_id,
            self.clock.tick + extra_ticks if expires else None,
        )
        self.changes.saved_replies[record_id] = replace(reply, saved_tick=tick)
        self.changes.saved_record_ids[record_id] = None
        return reply

    def delete_saved_reply(self, record_id: str) -> None:
        del self.changes.saved_replies[record_id]
        self.changes.fields[keys.build_deduplication_key(self.workflow_id), record_id] = None

    def remove_expiry_entry(self, tick: int, record_id: str) -> None:
        prefix = keys.build_expiry_prefix(tick, record_id)
        self.changes.index_entries[keys.EXPIRY_INDEX, (prefix + self.workflow_id).encode()] = False
        if prefix == self.header.last_expiry_entry:  # entries are removed in order
            self.header.last_expiry_entry = ""

    def get_saved_reply(self, request_id: str) -> Reply | None:
        return self.changes.saved_replies.get(request_id)

    def add_waiter(self, address: str, request_id: str, update_id: str | None) -> None:
        now_ms, count = self.context.now_ms, len(self.waiters)
        # Pruning only at powers of two keeps the amortized cost constant.
        if count >= 16 and count.bit_count() == 1 and request_id not in self.waiters:
            self.waiters = filter_live_waiters(self.waiters, now_ms)
        self.waiters[request_id] = Waiter(address, now_ms, update_id)


def filter_live_waiters(waiters: dict[str, Waiter], now_ms: int) -> dict[str, Waiter]:
    cutoff_ms = now_ms - WAITER_TIMEOUT_MS
    return {key: waiter for key, waiter in waiters.items() if waiter.requested_ms > cutoff_ms}
