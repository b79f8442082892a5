"""Computes when each of an activity's four timeouts expires."""

from perdure.coordinator.state.activity_transitions import may_be_running
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.state import ActivityState, OpenActivity
from perdure.shared.protocol.value_types import TimeoutType

# The time allowed for a report to arrive. A dispatched attempt is presumed started after it.
REPORT_GRACE_MS = 2_000


def find_next_timeout(state: MutableState, task: OpenActivity) -> tuple[int, TimeoutType] | None:
    if task.expired_timeout:
        return None
    spec, started_ms = task.scheduled_event.activity, task.started_ms
    if task.state is ActivityState.DISPATCHED and may_be_running(task):
        started_ms = task.dispatched_ms + REPORT_GRACE_MS
    deadlines: list[tuple[int, TimeoutType]] = []
    if spec.total_timeout_ms is not None:
        scheduled_ms = task.timeouts_restarted_ms or task.scheduled_event.time_ms + spec.delay_ms
        deadlines.append((scheduled_ms + spec.total_timeout_ms + 1, "SCHEDULE_TO_CLOSE"))
    if spec.queue_timeout_ms is not None and not started_ms and not task.not_before_ms:
        deadlines.append((task.waiting_since_ms + spec.queue_timeout_ms + 1, "SCHEDULE_TO_START"))
    reachable_ms, stall_range_ms = state.context.reachable_since_ms, state.context.stall_range_ms
    if spec.timeout_ms is not None and started_ms:
        due_ms = started_ms + spec.timeout_ms + 1
        if task.dispatched_ms < reachable_ms:
            due_ms = max(due_ms, reachable_ms + REPORT_GRACE_MS)
        deadlines.append((due_ms, "START_TO_CLOSE"))
    if spec.heartbeat_timeout_ms is not None and started_ms:
        last_seen_ms = max(started_ms, task.heartbeat_ms)
        if last_seen_ms < reachable_ms:
            last_seen_ms = reachable_ms + REPORT_GRACE_MS
        due_ms = last_seen_ms + spec.heartbeat_timeout_ms + 1
        if due_ms in stall_range_ms:  # a heartbeat may have arrived while the loop was blocked
            due_ms = stall_range_ms.stop + REPORT_GRACE_MS
        deadlines.append((due_ms, "HEARTBEAT"))
    return min(deadlines, default=None)


def update_deadline(state: MutableState, task: OpenActivity) -> None:
    """Sets `task.due_ms` to the end of its delay or its earliest timeout, whichever is first."""
    spec, due_ms = task.scheduled_event.activity, task.not_before_ms
    if not (
        spec.timeout_ms is None
        and spec.total_timeout_ms is None
        and spec.queue_timeout_ms is None
        and spec.heartbeat_timeout_ms is None
    ) and (timeout := find_next_timeout(state, task)):
        due_ms = min(due_ms or timeout[0], timeout[0])
    if due_ms != task.due_ms:
        state.set_deadline(task, due_ms)
