"""Assigns queued tasks to members that have free slots."""

import math
from collections.abc import Container
from heapq import heapify, heappop, heapreplace
from typing import cast

from perdure.coordinator.cluster.member_registry import Assignment, MemberRegistry, RouteCapacity
from perdure.coordinator.matching.priority_hints import PriorityHints
from perdure.coordinator.matching.task_queues import FAST_TASKS_PER_ROUND, QueuedTask, TaskQueue
from perdure.coordinator.rules import activities, compatibility, decision_tasks, standalone_tasks
from perdure.coordinator.rules.decision_tasks import can_precede_commit
from perdure.coordinator.state.batch_context import MAX_BATCH_BYTES
from perdure.coordinator.state.cache import CacheEntry, MutableStateCache
from perdure.shared.builds import gap_analysis
from perdure.shared.hooks import observers
from perdure.shared.protocol import messages
from perdure.shared.protocol.builds import rank_route
from perdure.shared.protocol.state import AbandonedAttempt, OpenActivity, OpenDecision, PendingTask
from perdure.shared.protocol.value_types import ANY_QUEUE, Route, TaskToken

# Bounds on the inputs that a member has been sent and has not yet started.
MAX_PREFETCH_BYTES = 8 * 1024 * 1024
MAX_ASSIGNED_BYTES = 4 * MAX_PREFETCH_BYTES
MIN_EVICTED_TASKS_TO_PURGE = 4_096

RECENT_TAKEOVER_S = 60  # by then, the input that crashed the last owner has recurred


class Dispatcher:
    def __init__(self, registry: MemberRegistry, cache: MutableStateCache) -> None:
        self.queues: dict[Route, TaskQueue] = {}
        self.registry = registry
        self.hints = PriorityHints(2.5 * cache.context.runtime.timing.heartbeat_interval_s)
        self.cache = cache
        self.last_takeover_s = -math.inf  # as in `Leases`
        self._context = cache.context
        self._nonempty_queues: dict[TaskQueue, None] = {}
        self._dispatch_number = 0
        self._evicted_task_count = 0  # of those that the queues may still hold

    def get_queue(self, route: Route) -> TaskQueue:
        queue = self.queues.get(route)
        if queue is None:
            queue = self.queues[route] = TaskQueue(route)
        return queue

    def get_capacities(self, queue: TaskQueue) -> list[RouteCapacity]:
        if queue.capacities_version != self.registry.version:
            queue.update_capacities(self.registry, self._context.builds)
        return queue.capacities

    def list_live_builds(self, route: Route) -> list[str]:
        self.get_capacities(queue := self.get_queue(route))
        return cast("list[str]", list(queue.capacities_by_build))

    def restore_tasks(self, entry: CacheEntry, now_s: float) -> None:
        """Registers the queued tasks and the assignments of a workflow that was just loaded."""
        workflow_id = entry.state.workflow_id
        for item in entry.state.items.values():
            if type(item) is AbandonedAttempt:
                task_token = TaskToken(workflow_id, item.task_key, item.nonce)
                assignment = Assignment(task_token, item.route, now_s, is_cancelling=True)
            elif isinstance(item, PendingTask) and item.member:
                task_token = TaskToken(workflow_id, item.key, item.nonce)
                route = entry.state.get_route(item)
                sent_s = now_s - max(0, self._context.now_ms - item.dispatched_ms) / 1000
                assignment = Assignment(task_token, route, sent_s, crash_count=item.crash_count)
                assignment.is_cancelling = type(item) is OpenActivity and bool(
                    item.cancel_event_id or item.expired_timeout
                )
            else:
                if isinstance(item, PendingTask) and item.queued_ms:
                    self.enqueue_task(entry, item, is_loaded=True)
                continue
            self.registry.restore_assignment(item.member, assignment)

    def has_crashed_with_owner(self, address: str, now_s: float) -> bool:
        """Whether the member of a restored task went silent, and so did a shard's last owner."""
        return self._is_takeover_recent(now_s) and self.registry.is_silent(address)

    def evict(self, entry: CacheEntry) -> None:
        """Removes the entry from the cache, and its assignments from their members."""
        if entry.is_cached:
            self.cache.evict(entry)
            for item in entry.state.items.values():
                if isinstance(item, (PendingTask, AbandonedAttempt)) and item.member:
                    self._remove_assignment(item.member, item.nonce)
            if entry.state.queued_count:
                self._purge_evicted_tasks(entry.state.queued_count)

    def _purge_evicted_tasks(self, new_count: int) -> None:
        """A stale task keeps its whole run in memory, so at most an eighth may be stale."""
        self._evicted_task_count += new_count
        if self._evicted_task_count < MIN_EVICTED_TASKS_TO_PURGE:
            return
        if 8 * self._evicted_task_count >= sum(len(queue.heap) for queue in self._nonempty_queues):
            self._evicted_task_count = 0
            for queue in self._nonempty_queues:
                queue.remove_stale_tasks()

    def observe_report(self, sender: str, report: messages.TaskReport) -> None:
        """Updates the route's duration estimate and the member's capacity from a report."""
        member = self.registry.members.get(sender)
        assignment = member and member.assignments.get(report.task_token.nonce)
        if member is None or not assignment:
            return
        if type(report) is messages.AttemptResult:
            self.get_queue(assignment.route).record_duration(report.elapsed_ms)
        elif type(report) is messages.AttemptProgress:
            member.assigned_bytes -= assignment.size_bytes
            assignment.size_bytes = 0
            if report.elapsed_ms:
                self.get_queue(assignment.route).record_duration(report.elapsed_ms)
        elif type(report) is messages.TaskRejected:
            self.get_queue(assignment.route).fast_result_count = 0
            if assignment.capacity is not None and report.at_capacity:
                assignment.capacity.is_full = True
        elif type(report) is messages.ClaimRequest and member.is_poller and assignment.capacity:
            member.free_slot(assignment)

    def dispatch(self, now_s: float) -> bool:
        """Returns True if tasks remain: it kept the commit small, or a task changed its queue."""
        context = self._context
        for address, nonce in context.released_assignments:
            self._remove_assignment(address, nonce)
        for workflow_id, task in context.enqueued_tasks:
            if entry := self.cache.entries.get(workflow_id):  # absent if a rule raised
                self.enqueue_task(entry, task, is_loaded=False)
        for query_task in context.query_tasks:
            self._send_query(query_task)
        context.released_assignments.clear()
        context.enqueued_tasks.clear()
        context.query_tasks.clear()

        # Queues share the members' slots, so the head with the highest priority goes first.
        queue_heap = []
        for index, queue in enumerate(list(self._nonempty_queues)):
            head = queue.get_head()
            if head is None:
                del self._nonempty_queues[queue]
            elif self.get_capacities(queue):
                queue_heap.append((head[0], queue.last_dispatch_number, index, queue))
        heapify(queue_heap)
        max_bytes = context.size_bytes + MAX_BATCH_BYTES
        while queue_heap:
            _, _, index, queue = queue_heap[0]
            if self._dispatch_group(queue, now_s, max_bytes) and (head := queue.get_head()):
                heapreplace(queue_heap, (head[0], queue.last_dispatch_number, index, queue))
            else:
                heappop(queue_heap)
            if context.size_bytes > max_bytes:
                return True
        return bool(context.enqueued_tasks)

    def list_heads(self) -> list[tuple[Route, int, str]]:
        """Returns the route, priority and workflow id of each served queue's next task."""
        return [
            (queue.plain_route, -head[0], head[4].state.workflow_id)
            for queue in self._nonempty_queues
            if self.get_capacities(queue) and (head := queue.get_head())
        ]

    def prune_queues(self, retained_routes: Container[Route]) -> None:
        """Removes the queues that are empty and that no member serves."""
        for route, queue in list(self.queues.items()):
            if not (queue.get_head() or self.get_capacities(queue) or route in retained_routes):
                del self.queues[route]

    def enqueue_task(self, entry: CacheEntry, task: PendingTask, is_loaded: bool) -> None:
        queue = self.get_queue(entry.state.get_queue_route(task))
        queue.push(entry, task, is_loaded)
        self._nonempty_queues[queue] = None

    def _remove_assignment(self, address: str, nonce: int) -> None:
        member = self.registry.members.get(address)
        if member is not None and (assignment := member.assignments.pop(nonce, None)):
            member.free_slot(assignment)
            if assignment.is_first_decision:
                entry = self.cache.entries.get(assignment.task_token.workflow_id)
                task_count = len(entry.state.items) if entry else 0
                self.get_queue(assignment.route).record_first_decision(task_count)

    def _dispatch_group(self, queue: TaskQueue, now_s: float, max_bytes: int) -> bool:
        """Sends one member the queue's head, and the fast tasks of equal priority behind it."""
        head = queue.get_head()
        if head is None:
            return False
        rank, _, _, _, _, task, _ = head
        if rank:
            self.hints.is_enabled = True
        if queue.evicted_rank is not None and queue.evicted_rank < rank:
            return False  # a task of higher priority is about to be loaded
        if type(task) is OpenDecision:
            capacity, max_count = self._select_decider(queue, head), FAST_TASKS_PER_ROUND
        else:
            capacity = self._select_least_loaded(queue, queue.capacities, task, -rank)
            max_count = 1 + min(queue.fast_result_count // 8, FAST_TASKS_PER_ROUND)
        if capacity is None:
            return False
        # With several deciders, each run goes to the one that has it cached.
        is_sticky = type(task) is OpenDecision and len(queue.capacities) > 1
        self._dispatch_number += 1
        queue.last_dispatch_number = self._dispatch_number
        for index in range(min(_count_free_slots(queue, capacity), max_count)):
            head = queue.get_head()
            if head is None or head[0] != rank or self._context.size_bytes > max_bytes:
                break
            if index and head[5].crash_count:
                break
            if is_sticky and index and self._select_decider(queue, head) is not capacity:
                break
            self._send_task(queue, capacity, now_s)
            if capacity.member.assigned_bytes > MAX_PREFETCH_BYTES:
                break
        return True

    def _select_least_loaded(
        self, queue: TaskQueue, capacities: list[RouteCapacity], task: PendingTask, priority: int
    ) -> RouteCapacity | None:
        selected, min_load, hints = None, 0.0, self.hints
        for capacity in capacities:
            if _count_free_slots(queue, capacity) <= 0:
                continue
            load = _compute_load(capacity, task)
            if (selected is None or load < min_load) and not (
                hints.is_enabled
                and hints.is_preempted(capacity.member, queue.plain_route, priority)
            ):
                selected, min_load = capacity, load
        return selected

    def _select_decider(self, queue: TaskQueue, head: QueuedTask) -> RouteCapacity | None:
        _, _, _, _, entry, task, _ = head
        if task.failure_count:  # rotate, because the cause may be in one process only
            capacity = queue.capacities[-1 - task.failure_count % len(queue.capacities)]
            if _count_free_slots(queue, capacity) > 0:
                return capacity
        run = entry.state.run
        capacities, address = queue.list_preferred_capacities(run.build), run.sticky_decider
        for capacity in capacities:
            if capacity.member.address == address and _count_free_slots(queue, capacity) > 0:
                return capacity
        priority, newest = run.workflow.priority, queue.newest_capacities
        selected = self._select_least_loaded(queue, capacities, task, priority)
        return selected or self._select_least_loaded(queue, newest, task, priority)

    def _send_task(self, queue: TaskQueue, capacity: RouteCapacity, now_s: float) -> None:
        _, _, _, _, entry, task, _ = queue.pop()
        route, member, state = queue.plain_route, capacity.member, entry.state
        address, name = member.address, member.heartbeat.name if member.heartbeat else ""
        for observer in observers:
            observer.on_dispatch(route.kind, (self._context.now_ms - task.queued_ms) / 1000)
        self.cache.touch_entry(entry)
        message: messages.ActivityTask | messages.DecisionTask
        if type(task) is OpenActivity:
            if route.queue == ANY_QUEUE and state.run.workflow.activity_overrides is not None:
                standalone_tasks.reschedule_task(state, task, capacity.route)
                return
            if task.build_results and activities.request_missing_permit(state, task):
                return
            size_bytes = len(task.scheduled_event.input or "")
            message = activities.dispatch_attempt(state, task, address, name, member.is_poller)
            if message.domain is None:
                message.gap_policy = gap_analysis.get_gap_policy(task.build_results, member.build)
                if message.last_heartbeat is not None:
                    results = filter(gap_analysis.is_about_details, task.build_results)
                    message.details_gap_policy = gap_analysis.get_gap_policy(results, member.build)
        else:
            assert type(task) is OpenDecision
            size_bytes = state.recent_event_bytes
            message = decision_tasks.dispatch_task(state, task, address, name, member.build)
        if (
            type(message) is messages.DecisionTask
            and can_precede_commit(state, message)
            and not (member.local_slots and self._may_repeat_crash(task, now_s))
        ):
            self._context.early_tasks.append((address, message))
        else:
            state.send(address, message)
        self._context.size_bytes += size_bytes + 200
        token, crash_count = message.task_token, task.crash_count
        assignment = Assignment(token, route, now_s, size_bytes, crash_count, capacity)
        if not state.run.previous_started_event_id:
            assignment.is_first_decision = True
            assignment.size_bytes += queue.first_decision_bytes
        member.add_assignment(assignment)

    def _may_repeat_crash(self, task: PendingTask, now_s: float) -> bool:
        """A task that crashes this node before its assignment is committed leaves no evidence."""
        return task.crash_count > 0 or self._is_takeover_recent(now_s)

    def _is_takeover_recent(self, now_s: float) -> bool:
        return now_s - self.last_takeover_s < RECENT_TAKEOVER_S

    def _send_query(self, task: messages.QueryTask) -> None:
        """If no decider serves the run, the caller resends the query."""
        route, entry = task.workflow.get_route(), self.cache.entries.get(task.query.workflow_id)
        if entry is None or not self.list_live_builds(route):
            return
        queue = self.get_queue(rank_route(route, gap_analysis.build_ranking(task.build_results)))
        self.get_capacities(queue)
        if task.query.build is None:
            capacities = queue.list_preferred_capacities(entry.state.run.build)
        else:
            capacities = self.get_queue(route).capacities_by_build.get(task.query.build, [])
        members = {capacity.member.address: capacity.member for capacity in capacities}
        member = members.get(entry.state.run.sticky_decider)
        if member is None and capacities:
            member = capacities[entry.shard_index % len(capacities)].member
        if member is None or gap_analysis.is_incompatible(task.build_results, member.build):
            entry.state.send(task.reply_to, compatibility.reject_query(task))
        else:
            task.gap_policy = gap_analysis.get_gap_policy(task.build_results, member.build)
            entry.state.send(member.address, task)


def _compute_load(capacity: RouteCapacity, task: PendingTask) -> float:
    """A member of this node comes first while it has a free slot, which prefetching is not.

    For a task that was lost in a crash it comes last, so that this coordinator would observe the
    next crash and could attribute it.
    """
    member, max_slots = capacity.member, capacity.max_slots
    if member.local_slots and task.crash_count:
        return math.inf
    if member.used_slots < member.local_slots and capacity.used_slots < (max_slots or math.inf):
        return -1
    return member.used_slots / member.slots


def _count_free_slots(queue: TaskQueue, capacity: RouteCapacity) -> int:
    member, max_slots = capacity.member, capacity.max_slots
    if capacity.is_full or member.is_blocked or member.assigned_bytes > MAX_ASSIGNED_BYTES:
        return 0
    slots, can_prefetch = member.slots, queue.fast_result_count and not member.is_poller
    if can_prefetch and member.assigned_bytes < MAX_PREFETCH_BYTES:
        slots = queue.compute_window(slots)
        max_slots = None if max_slots is None else queue.compute_window(max_slots)
    free_slots = slots - member.used_slots
    return free_slots if max_slots is None else min(free_slots, max_slots - capacity.used_slots)
