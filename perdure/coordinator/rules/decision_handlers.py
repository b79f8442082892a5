"""Applies the decisions of one decision task, in order. Each but a stream write adds an event."""

from collections.abc import Callable
from typing import Any

from perdure.coordinator.rules import activities, children, closing, streams, timers, updates
from perdure.coordinator.rules.decision_scheduling import schedule_decision_task
from perdure.coordinator.state import run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import decisions, events, limits
from perdure.shared.protocol.decisions import AnyDecision, RecordMarker, RejectDecision, SetTags

CLOSE_DECISIONS = frozenset(decisions.CloseDecision.__subclasses__())


def apply_decisions(
    state: MutableState, batch: list[AnyDecision], completed_event_id: int, has_unseen_events: bool
) -> None:
    for decision in batch:
        if type(decision) in CLOSE_DECISIONS:
            is_stale = has_unseen_events or state.needs_decision_task
            if not (is_stale and state.semantics.rejects_close_with_unseen_events):
                _HANDLERS[type(decision)](state, decision, completed_event_id)
                return
            decision = RejectDecision(decision, "UNHANDLED_DECISION")
        _HANDLERS[type(decision)](state, decision, completed_event_id)


def find_exceeded_limit(state: MutableState, batch: list[AnyDecision]) -> str | None:
    """Returns an error message if the decisions would exceed a limit. A run can always close."""
    if not batch or type(batch[0]) in CLOSE_DECISIONS:
        return None
    chunks = [decision.chunk for decision in batch if type(decision) is decisions.WriteStream]
    if chunks and (message := streams.find_exceeded_limit(state, chunks)):
        return message
    if state.run.last_event_id + len(batch) > limits.MAX_HISTORY_EVENTS:
        return (
            f"the history would exceed its limit of {limits.MAX_HISTORY_EVENTS:,} events; "
            "use continue_as_new before then"
        )
    if len(state.items) + len(batch) > limits.MAX_OPEN_TASKS:
        new_task_count = sum(isinstance(decision, _TASK_CREATING_DECISIONS) for decision in batch)
        if new_task_count and len(state.items) + new_task_count > limits.MAX_OPEN_TASKS + 1:
            return (
                f"the run would exceed its limit of {limits.MAX_OPEN_TASKS:,} open tasks; "
                "start them in batches, or distribute them over child workflows"
            )
    return None


def _record_marker(state: MutableState, marker: RecordMarker, completed_event_id: int) -> None:
    state.add_event(events.MarkerRecorded, completed_event_id, marker.marker_name, marker.details)


def _set_tags(state: MutableState, decision: SetTags, completed_event_id: int) -> None:
    state.add_event(events.WorkflowTagsSet, completed_event_id, decision.tags)
    run_transitions.set_tags(state, decision.tags)


def _set_attributes(
    state: MutableState, decision: decisions.SetAttributes, completed_event_id: int
) -> None:
    state.add_event(events.WorkflowAttributesSet, completed_event_id, decision.attributes)
    run_transitions.set_attributes(state, decision.attributes)


def _reject_decision(state: MutableState, rejection: RejectDecision, completed_id: int) -> None:
    fields = completed_id, rejection.cause
    match rejection.decision:
        case decisions.ScheduleActivityTask(activity_id, spec):
            state.add_event(events.ScheduleActivityTaskFailed, *fields, activity_id, spec)
        case decisions.ScheduleLambdaFunction(function_id, name):
            state.add_event(events.ScheduleLambdaFunctionFailed, *fields, function_id, name)
        case decisions.StartChildWorkflowExecution(child_id, workflow, control=control):
            child_fields = 0, completed_id, child_id, rejection.cause, workflow, control
            state.add_event(events.StartChildWorkflowExecutionFailed, *child_fields)
        case decisions.CompleteWorkflowExecution():
            state.add_event(events.CompleteWorkflowExecutionFailed, *fields)
        case decisions.FailWorkflowExecution():
            state.add_event(events.FailWorkflowExecutionFailed, *fields)
        case decisions.CancelWorkflowExecution():
            state.add_event(events.CancelWorkflowExecutionFailed, *fields)
        case decisions.ContinueAsNewWorkflowExecution():
            state.add_event(events.ContinueAsNewWorkflowExecutionFailed, *fields)
        case decision:
            raise ValueError(f"cannot reject a {type(decision).__name__}: it has no failure event")
    schedule_decision_task(state)


_TASK_CREATING_DECISIONS = (
    decisions.ScheduleActivityTask,
    decisions.StartTimer,
    decisions.StartChildWorkflowExecution,
    decisions.AwaitExternalWorkflowExecution,
    decisions.SignalExternalWorkflowExecution,
)

_HANDLERS: dict[type, Callable[[MutableState, Any, int], None]] = {
    decisions.ScheduleActivityTask: activities.schedule_activity,
    decisions.RequestCancelActivityTask: activities.request_cancel,
    decisions.StartTimer: timers.start_timer,
    decisions.CancelTimer: timers.cancel_timer,
    decisions.RecordMarker: _record_marker,
    decisions.SetTags: _set_tags,
    decisions.SetAttributes: _set_attributes,
    decisions.WriteStream: streams.write_stream,
    decisions.AcceptUpdate: updates.accept_update,
    decisions.CompleteUpdate: updates.complete_update,
    decisions.StartChildWorkflowExecution: children.start_child,
    decisions.AwaitExternalWorkflowExecution: children.await_external_workflow,
    decisions.SignalExternalWorkflowExecution: children.signal_external_workflow,
    decisions.RequestCancelExternalWorkflowExecution: children.cancel_external_workflow,
    decisions.CompleteWorkflowExecution: closing.apply_close_decision,
    decisions.FailWorkflowExecution: closing.apply_close_decision,
    decisions.CancelWorkflowExecution: closing.apply_close_decision,
    decisions.ContinueAsNewWorkflowExecution: closing.continue_as_new,
    decisions.RejectDecision: _reject_decision,
}
