"""A run that is one activity. The coordinator makes its decisions, so it needs no decider.

A task by name takes its options from a worker's manifest. Until a worker has announced the
activity, it is scheduled on `ANY_QUEUE`. That call is never sent: its dispatch replaces it.
"""

import logging

from msgspec.structs import replace

from perdure.coordinator.rules import activities, closing, timeouts
from perdure.coordinator.state.activity_transitions import backdate_timeouts
from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.run_transitions import get_uncommitted_event
from perdure.shared.protocol import decisions, events
from perdure.shared.protocol.state import OpenActivity
from perdure.shared.protocol.value_types import ANY_QUEUE, ActivitySpec, FailureInfo, Route

logger = logging.getLogger("perdure")

ACTIVITY_ID = "1"
NO_DECISION_TASK_ID = 0
_TIMEOUT_OPTIONS = {
    "START_TO_CLOSE": "timeout",
    "SCHEDULE_TO_START": "queue_timeout",
    "SCHEDULE_TO_CLOSE": "total_timeout",
    "HEARTBEAT": "heartbeat_timeout",
}


def advance_task(state: MutableState, spec: ActivitySpec) -> None:
    """Call after each input and deadline of the open run, so that its events are uncommitted."""
    if (task := state.find_item(OpenActivity, ACTIVITY_ID)) is None:
        if isinstance(event := get_uncommitted_event(state, -1), events.ActivityTaskClosed):
            closing.apply_close_decision(
                state, _build_close_decision(state, event), NO_DECISION_TASK_ID
            )
            return
        started = get_uncommitted_event(state, 0)
        assert type(started) is events.WorkflowExecutionStarted
        if state.run.workflow.activity_overrides is not None:
            spec = _resolve_options(state, spec) or replace(spec, queue=ANY_QUEUE, limit=None)
        schedule = decisions.ScheduleActivityTask(ACTIVITY_ID, spec, started.input)
        activities.schedule_activity(state, schedule, NO_DECISION_TASK_ID)
    elif state.run.cancel_requested and not task.cancel_event_id:
        cancel = decisions.RequestCancelActivityTask(ACTIVITY_ID)
        activities.request_cancel(state, cancel, NO_DECISION_TASK_ID)
        advance_task(state, spec)


def reschedule_task(state: MutableState, task: OpenActivity, worker_route: Route) -> None:
    """Replaces the call on `ANY_QUEUE`. Its delay and its timeouts still count from the start."""
    scheduled, requested = task.scheduled_event, state.run.workflow.activity
    assert requested is not None
    # A worker of release 0.1.0 announces only its routes.
    spec = _resolve_options(state, requested) or replace(requested, queue=worker_route.queue)
    ready_ms = scheduled.time_ms + spec.delay_ms
    spec = replace(spec, delay_ms=max(0, ready_ms - state.context.now_ms))
    cancel = decisions.RequestCancelActivityTask(ACTIVITY_ID)
    activities.request_cancel(state, cancel, NO_DECISION_TASK_ID)
    schedule = decisions.ScheduleActivityTask(ACTIVITY_ID, spec, scheduled.input)
    activities.schedule_activity(state, schedule, NO_DECISION_TASK_ID)
    if new_task := state.find_item(OpenActivity, ACTIVITY_ID):
        backdate_timeouts(state, new_task, ready_ms)
        timeouts.update_deadline(state, new_task)


def _resolve_options(state: MutableState, requested: ActivitySpec) -> ActivitySpec | None:
    """Returns the definition's options with the caller's overrides. A live build is preferred."""
    known, name, version = state.context.builds, requested.name, requested.version
    live_builds = state.context.list_live_builds(Route("activity", ANY_QUEUE, name, version))
    if (spec := known.find_activity(name, version, live_builds or known.manifests)) is None:
        return None
    overrides = {
        name: getattr(requested, name) for name in state.run.workflow.activity_overrides or ()
    }
    return replace(spec, **overrides | {"idempotent": spec.idempotent and requested.idempotent})


def _build_close_decision(
    state: MutableState, event: events.ActivityTaskClosed
) -> decisions.CloseDecision:
    match event:
        case events.ActivityTaskCompleted():
            return decisions.CompleteWorkflowExecution(event.result)
        case events.ActivityTaskFailed():
            failure, is_logged = event.failure, bool(event.failure.lineage)  # by its worker
        case events.ActivityTaskTimedOut():
            message, is_logged = f"it exceeded its {_TIMEOUT_OPTIONS[event.timeout_type]}", False
            failure = FailureInfo("TimeoutError", message, lineage=("builtins.TimeoutError",))
        case _:
            return decisions.CancelWorkflowExecution()
    if not is_logged:
        logger.error("task %r failed with %s; it is not retried", state.workflow_id, failure.type)
    return decisions.FailWorkflowExecution(failure)
