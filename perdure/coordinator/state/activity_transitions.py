"""The state machine of an activity. `OpenActivity.state` derives the state from stored fields.

An attempt normally goes READY → QUEUED → DISPATCHED → STARTED, and may first be DELAYED or
AWAITING_PERMIT. A retry returns the activity to READY. `TRANSITIONS` lists every transition.

An activity can close in any state. A cancel request, a claim and an expired timeout are recorded
beside the state, because they change only which transition a rule chooses.
"""

from itertools import filterfalse

from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.stream_transitions import discard_attempt_items
from perdure.shared.builds.gap_analysis import is_about_details
from perdure.shared.protocol.events import ActivityTaskStarted
from perdure.shared.protocol.search_indexes import build_retrying_entry
from perdure.shared.protocol.state import AbandonedAttempt, ActivityState, OpenActivity
from perdure.shared.protocol.value_types import FailureInfo, Payload, TaskToken, TimeoutType

READY, DELAYED, AWAITING_PERMIT, QUEUED, DISPATCHED, STARTED, DEFERRED = ActivityState

# For the function of each name: the states in which it may be called, and the resulting state.
TRANSITIONS = {
    "begin_delay": ({READY}, DELAYED),
    "end_delay": ({READY, DELAYED}, READY),  # READY: the delay is 0
    "await_permit": ({READY}, AWAITING_PERMIT),
    "grant_permit": ({AWAITING_PERMIT}, READY),
    "enqueue_attempt": ({READY}, QUEUED),
    "suspend_attempt": ({READY, AWAITING_PERMIT, QUEUED}, READY),
    "dispatch_attempt": ({QUEUED}, DISPATCHED),
    "start_attempt": ({DISPATCHED}, STARTED),
    "defer_attempt": ({STARTED, DEFERRED}, DEFERRED),  # DEFERRED: a duplicate report
    "withdraw_attempt": ({DISPATCHED, STARTED, DEFERRED}, READY),  # the last two: undelivered
    "abandon_attempt": ({DISPATCHED, STARTED}, READY),
    "begin_next_attempt": ({READY, DISPATCHED, STARTED, DEFERRED}, READY),  # READY: abandoned
}


class InvalidTransitionError(Exception):
    pass


def may_be_running(task: OpenActivity) -> bool:
    """An attempt that needs a claim cannot start before the coordinator has granted it."""
    needs_claim = task.member_is_poller or not task.scheduled_event.activity.idempotent
    return bool(task.member and (task.claim_id or not needs_claim))


def _begin_transition(state: MutableState, task: OpenActivity, name: str) -> None:
    if task.state not in TRANSITIONS[name][0]:
        raise InvalidTransitionError(
            f"{name} requires a state in {sorted(map(str, TRANSITIONS[name][0]))}, "
            f"but activity {task.key} of workflow {state.workflow_id!r} is {task.state}"
        )
    state.changes.item_keys[task.key] = None


def begin_delay(state: MutableState, task: OpenActivity, delay_ms: int) -> None:
    _begin_transition(state, task, "begin_delay")
    task.not_before_ms = state.context.now_ms + delay_ms + 1


def end_delay(state: MutableState, task: OpenActivity) -> None:
    _begin_transition(state, task, "end_delay")
    task.not_before_ms, task.waiting_since_ms = 0, state.context.now_ms


def await_permit(state: MutableState, task: OpenActivity) -> None:
    _begin_transition(state, task, "await_permit")
    task.permit_id = state.context.runtime.generate_nonce()


def grant_permit(state: MutableState, task: OpenActivity) -> None:
    _begin_transition(state, task, "grant_permit")
    task.permit_granted = True


def enqueue_attempt(state: MutableState, task: OpenActivity) -> None:
    _begin_transition(state, task, "enqueue_attempt")
    state.enqueue_task(task)


def suspend_attempt(state: MutableState, task: OpenActivity) -> None:
    _begin_transition(state, task, "suspend_attempt")
    state.withdraw_task(task)
    task.permit_id, task.permit_granted = 0, False


def dispatch_attempt(
    state: MutableState, task: OpenActivity, member: str, identity: str, is_poller: bool
) -> TaskToken:
    _begin_transition(state, task, "dispatch_attempt")
    task.identity, task.member_is_poller = identity, is_poller
    return state.assign_task(task, member)


def start_attempt(state: MutableState, task: OpenActivity, elapsed_ms: int) -> None:
    """Only the first attempt to start adds an event."""
    _begin_transition(state, task, "start_attempt")
    now_ms = state.context.now_ms
    task.started_ms = min(max(now_ms - elapsed_ms, task.dispatched_ms), now_ms)
    if not task.started_event_id:
        event_id, time_ms = state.allocate_event_header(task.started_ms)
        task.started_event_id, early_ms = event_id, time_ms - task.started_ms
        event = ActivityTaskStarted(event_id, time_ms, task.key, task.identity, early_ms)
        state.append_event(event)


def defer_attempt(state: MutableState, task: OpenActivity, result_schema: str | None) -> None:
    _begin_transition(state, task, "defer_attempt")
    task.result_schema = result_schema
    state.release_member(task)


def withdraw_attempt(state: MutableState, task: OpenActivity) -> None:
    """Takes back an attempt whose code never ran. It keeps its permit and its queue timeout."""
    _begin_transition(state, task, "withdraw_attempt")
    discard_attempt_items(state, task)
    state.withdraw_task(task)
    task.started_ms = 0


def abandon_attempt(state: MutableState, task: OpenActivity, limit_key: str | None) -> None:
    """Moves the attempt's assignment and permit to an `AbandonedAttempt`."""
    _begin_transition(state, task, "abandon_attempt")
    key = state.allocate_key()
    assignment = task.key, task.nonce, task.member, state.get_route(task)
    is_awaited = state.semantics.awaits_stopped_attempts and may_be_running(task)
    state.add_item(AbandonedAttempt(key, 0, *assignment, limit_key, task.permit_id, is_awaited))
    task.member, task.permit_granted = "", False
    task.nonce = task.claim_id = task.permit_id = task.started_ms = 0


def begin_next_attempt(
    state: MutableState, task: OpenActivity, failure: FailureInfo | None
) -> None:
    """Without a `failure`, the previous attempt does not count against the retry policy."""
    _begin_transition(state, task, "begin_next_attempt")
    discard_attempt_items(state, task)
    state.withdraw_task(task)
    task.attempt += 1
    task.build_results = tuple(filterfalse(is_about_details, task.build_results))
    task.started_ms = task.heartbeat_ms = task.permit_id = 0
    task.permit_granted, task.expired_timeout = False, None
    if failure is not None:
        task.failure_count += 1
        task.first_failure, task.latest_failure = task.first_failure or failure, failure
        state.changes.index_entries[build_retrying_entry(state.run, task.key)] = True


# Changes that leave the activity's state as it is


def record_claim(state: MutableState, task: OpenActivity, claim_id: int, name: str | None) -> None:
    state.mark_changed(task)
    task.claim_id, task.identity = claim_id, task.identity if name is None else name


def record_completed_input(state: MutableState, task: OpenActivity, input: Payload) -> None:
    """Forks find it in the event. The compatibility results were about the previous input."""
    state.mark_changed(task)
    task.completed_input, task.build_results = input, ()
    if state.semantics.supports_extensions:
        event = state.add_event(ActivityTaskStarted, task.key, task.identity, 0, input)
        task.started_event_id = task.started_event_id or event.id


def record_cancel_request(state: MutableState, task: OpenActivity, event_id: int) -> None:
    state.mark_changed(task)
    task.cancel_event_id = event_id


def record_timeout(state: MutableState, task: OpenActivity, timeout_type: TimeoutType) -> None:
    state.mark_changed(task)
    task.expired_timeout = timeout_type


def backdate_timeouts(state: MutableState, task: OpenActivity, ready_ms: int) -> None:
    state.mark_changed(task)
    task.timeouts_restarted_ms = task.waiting_since_ms = ready_ms


def record_heartbeat(state: MutableState, task: OpenActivity, progress: float | None) -> None:
    state.mark_changed(task)
    task.heartbeat_ms = state.context.now_ms
    if progress is not None:
        task.progress = progress


def record_details(state: MutableState, task: OpenActivity, details: Payload | None) -> None:
    if details is not None:
        state.mark_changed(task)
        task.heartbeat_details = details
