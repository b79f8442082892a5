"""Starts a run from a copy of a prefix of another run's history. The source is never changed."""

from msgspec.structs import replace

from perdure.coordinator.internal_messages import PrefetchedFork
from perdure.coordinator.rules import (
    activities,
    replies,
    reusable_results,
    run_permits,
    signals,
    starts,
)
from perdure.coordinator.rules.children import reopen_request
from perdure.coordinator.rules.decision_scheduling import schedule_decision_task
from perdure.coordinator.rules.timers import open_timer
from perdure.coordinator.state import activity_transitions, decision_transitions, run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.semantics import get_semantics
from perdure.shared.protocol import events, forks
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.id_conflicts import resolve_id_conflict
from perdure.shared.protocol.requests import ErrorCode, Reply
from perdure.shared.protocol.state import OpenActivity, OpenUpdate, Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, SignalData


def handle_fork(state: MutableState, sender: str, request: PrefetchedFork) -> Reply:
    source, history = request.source_run, request.history
    is_retry = request.source.workflow_id == state.workflow_id
    # The source was read before this batch, so a retry's workflow may have been deleted since.
    if source is None or (is_retry and not (state.exists or state.header.past_run_count)):
        ref = request.source
        message = f"run {ref.run_id} of workflow {ref.workflow_id!r} is not in the store"
        return replies.reject_request(state, request, ErrorCode.NOT_FOUND, message)
    if rejection := _validate_fork(state, request, source, is_retry):
        return rejection
    boundary = forks.find_fork_boundary(history, request.last_event_id)
    copied_events, later_events = history[:boundary], history[boundary:] if is_retry else []
    assert isinstance(history[0], events.WorkflowExecutionStarted)
    spec = replace(history[0].workflow, delay_ms=0)
    for event in copied_events:
        if isinstance(event, events.WorkflowTagsSet):
            spec = replace(spec, tags=event.tags)
        elif isinstance(event, events.WorkflowAttributesSet):
            spec = replace(spec, attributes=event.attributes)
    pending = forks.find_pending_operations(copied_events)
    previous_id = pending.previous_started_event_id
    run = Run(
        state.workflow_id,
        starts.generate_run_id(state),
        spec,
        state.context.now_ms,
        # A retry keeps its source's start request, so that handles and a parent's policy reach it.
        source.start_request_id if is_retry else request.request_id,
        parent=source.parent if is_retry else None,
        last_decision_nonce=state.context.runtime.generate_nonce() if previous_id else 0,
        previous_started_event_id=previous_id,
        cancel_requested=events.WorkflowExecutionCancelRequested in map(type, copied_events),
        forked_from=request.source,
    )
    run_transitions.begin_run(state, run)
    for event in copied_events:
        state.append_event(event)
    if started := pending.started_decision:
        scheduled_id = started.scheduled_event_id
        state.add_event(events.DecisionTaskDiscarded, scheduled_id, started.id, "FORKED")
    fields = request.source, state.workflow_id, run.run_id, request.actor, request.digest_key
    state.add_event(events.WorkflowExecutionForked, *fields)
    run_permits.add_permit(state)
    if pending.scheduled_decision_event_ids:
        decision_transitions.create_task(state, pending.scheduled_decision_event_ids[0])
    schedule_decision_task(state)
    starts.start_workflow_timeout(state)
    # The first later event is the failed step, which runs again even if it has a result.
    _reopen_activities(state, pending, later_events[1:])
    _copy_completed_inputs(state, history)
    _reopen_other_operations(state, pending, is_retry)
    for event in later_events:
        if isinstance(event, events.WorkflowExecutionSignaled):
            signal = SignalData(event.signal_name, event.input, event.context)
            signals.record_signal(state, signal, event.request_id, event.external, event.actor)
    reusable_results.collect_results(state, later_events, request.input_digests)
    return replies.accept_request(state, request)


def _validate_fork(
    state: MutableState, request: PrefetchedFork, source: Run, is_retry: bool
) -> Reply | None:
    if not get_semantics(source.workflow).supports_extensions:
        message = "an SWF run cannot be forked or retried"
        return replies.reject_request(state, request, ErrorCode.INVALID, message)
    if rejection := starts.reject_if_invalid(state, request, source.workflow):
        return rejection
    if rejection := replies.reject_if_store_full(state, request):
        return rejection
    if state.exists and (state.is_open or not is_retry or state.run.run_id != source.run_id):
        return resolve_id_conflict(request, state.run)
    if is_retry and source.status in OPEN_STATUSES:  # so its last events may not have been read
        message = f"run {source.run_id} was still open when its history was read; retry later"
        return replies.reject_request(state, request, ErrorCode.OPEN, message)
    return None


def _reopen_activities(
    state: MutableState, pending: forks.PendingOperations, later_events: list[AnyEvent]
) -> None:
    now_ms = state.context.now_ms
    completions = (event for event in later_events if type(event) is events.ActivityTaskCompleted)
    results = {event.scheduled_event_id: event.result for event in completions}
    for key, event in pending.activities.items():
        task = OpenActivity(
            key,
            0,
            scheduled_event=event,
            scheduling_run_id=pending.scheduling_run_ids[key],
            timeouts_restarted_ms=max(now_ms, event.time_ms + event.activity.delay_ms),
            started_event_id=pending.started_events[key].id if key in pending.started_events else 0,
            cancel_event_id=pending.cancel_event_ids.get(event.activity_id, 0),
        )
        state.add_item(task)
        if key in results:
            activities.complete_activity(state, task, results[key])
        elif task.cancel_event_id:
            activities.close_as_cancelled(state, task)
        else:
            activities.schedule_attempt(state, task, task.timeouts_restarted_ms - now_ms)


def _copy_completed_inputs(state: MutableState, history: list[AnyEvent]) -> None:
    """A reopened activity keeps the values of its default factories, like its idempotency key."""
    started = (event for event in history if type(event) is events.ActivityTaskStarted)
    inputs = {event.scheduled_event_id: event.input for event in started if event.input}
    for key, input in inputs.items():
        if type(task := state.items.get(key)) is OpenActivity:
            activity_transitions.record_completed_input(state, task, input)


def _reopen_other_operations(
    state: MutableState, pending: forks.PendingOperations, is_retry: bool
) -> None:
    for timer_event in pending.timers.values():
        open_timer(state, timer_event)
    for update_event in pending.updates.values():
        state.add_item(OpenUpdate(update_event.id, 0, update_event.update_id, update_event.name))
    for key, event in pending.external_requests.items():
        run_id, started_event = pending.scheduling_run_ids[key], pending.started_events.get(key)
        reopen_request(state, event, run_id, started_event, owns_children=is_retry)
