"""Changes to a run's decision task: scheduled, started, and then completed or requeued."""

from perdure.coordinator.state import run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol.builds import Compatibility
from perdure.shared.protocol.events import DecisionTaskScheduled, DecisionTaskStarted
from perdure.shared.protocol.requests import Update
from perdure.shared.protocol.state import DECISION_KEY, OpenDecision
from perdure.shared.protocol.value_types import FailureInfo, Status


def add_scheduled_event(state: MutableState) -> int:
    queue, timeout_ms = state.queue_override
    return state.add_event(DecisionTaskScheduled, queue, timeout_ms).id


def create_task(state: MutableState, scheduled_event_id: int) -> None:
    """With `scheduled_event_id` 0, the task is speculative."""
    timeout_ms = state.queue_override[1]
    due_ms = 0 if timeout_ms is None else state.context.now_ms + timeout_ms + 1
    task = OpenDecision(DECISION_KEY, due_ms)
    task.scheduled_event_id, task.speculative = scheduled_event_id, not scheduled_event_id
    state.add_item(task)
    state.enqueue_task(task)


def request_task_after_decisions(state: MutableState) -> None:
    state.needs_decision_task = True


def schedule_next_task(state: MutableState, task: OpenDecision) -> None:
    state.mark_changed(task)
    task.next_scheduled_event_id = add_scheduled_event(state)


def end_speculation(state: MutableState, task: OpenDecision) -> None:
    state.mark_changed(task)
    task.speculative = False
    if not task.started_event_id:
        task.scheduled_event_id = add_scheduled_event(state)


def end_delay(state: MutableState, task: OpenDecision) -> None:
    state.mark_changed(task)
    task.not_before_ms = 0
    state.set_deadline(task, 0)
    state.enqueue_task(task)


def start_task(state: MutableState, task: OpenDecision, identity: str | None) -> None:
    """A speculative task only reserves the ids of its two events."""
    state.mark_changed(task)
    if task.speculative:
        task.scheduled_event_id, task.started_ms = state.allocate_event_header(state.context.now_ms)
        task.started_event_id = task.scheduled_event_id + 1
    else:
        event = state.add_event(DecisionTaskStarted, task.scheduled_event_id, identity)
        task.started_event_id, task.started_ms = event.id, event.time_ms


def attach_updates(state: MutableState, task: OpenDecision, updates: tuple[Update, ...]) -> None:
    state.mark_changed(task)
    state.dispatched_updates, task.has_updates = updates, bool(updates)


def claim_task(state: MutableState, task: OpenDecision, claim_id: int, name: str | None) -> None:
    start_task(state, task, name)
    task.claim_id = claim_id
    timeout_ms = state.run.workflow.decision_timeout_ms
    state.set_deadline(task, 0 if timeout_ms is None else task.started_ms + timeout_ms + 1)


def complete_task(state: MutableState, task: OpenDecision) -> None:
    """Call `finish_applying_decisions` after applying the task's decisions."""
    run = run_transitions.edit_run(state)
    run.last_decision_nonce, run.previous_started_event_id = task.nonce, task.started_event_id
    run.pending_signal_count = task.unseen_signal_count
    run.pending_signal_bytes = task.unseen_signal_bytes
    if (unseen_events := state.get_events_after(task.started_event_id)) is not None:
        state.recent_events = unseen_events
        state.recent_event_bytes = sum(map(len, unseen_events)) if unseen_events else 0
    remove_task(state, task)
    state.is_applying_decisions, state.needs_decision_task = True, False
    if not task.next_scheduled_event_id:
        state.must_commit_first = False


def finish_applying_decisions(state: MutableState) -> None:
    state.is_applying_decisions = False


def remove_task(state: MutableState, task: OpenDecision) -> None:
    state.withdraw_task(task)
    state.remove_item(task)
    state.dispatched_updates = ()
    if state.run.status is Status.STUCK:
        run_transitions.set_status(state, Status.RUNNING)


def requeue_task(state: MutableState, task: OpenDecision, delay_ms: int = 0) -> None:
    state.withdraw_task(task)
    state.dispatched_updates = ()
    if task.started_event_id > state.run.last_event_id:  # speculative, and its events are unwritten
        task.scheduled_event_id = task.started_event_id = delay_ms = 0
    if delay_ms:
        task.not_before_ms = state.context.now_ms + delay_ms
        state.set_deadline(task, task.not_before_ms)
    else:
        state.enqueue_task(task)


def fail_task(state: MutableState, task: OpenDecision, failure: FailureInfo, delay_ms: int) -> None:
    requeue_task(state, task, delay_ms)
    task.failure_count += 1
    task.first_failure, task.latest_failure = task.first_failure or failure, failure
    task.closing = False
    # The retry goes to every build again, except those that are known to be unable to take it.
    task.build_results = tuple(
        v for v in task.build_results if v.compatibility is Compatibility.INCOMPATIBLE
    )
    if state.run.status is Status.RUNNING:
        run_transitions.set_status(state, Status.STUCK)


def defer_new_signals(state: MutableState, task: OpenDecision) -> None:
    state.mark_changed(task)
    task.closing = True
