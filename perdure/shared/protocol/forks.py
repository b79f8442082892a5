"""History analysis for the client, which plans a fork, and the coordinator, which applies it."""

from dataclasses import dataclass, field

from perdure.shared.protocol import events
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.protocol.outcomes import CLOSING_EVENT_TYPES

COMPENSATING_MARKER = "perdure:compensating"


def find_fork_boundary(history: list[AnyEvent], max_event_id: int) -> int:
    """Returns the id of the last event to copy, which is at most `max_event_id`.

    The copy has no closing event, and has all or none of the decisions of each decision task.
    """
    if type(started := history[0]) is events.WorkflowExecutionStarted and started.workflow.activity:
        return 1  # a standalone task runs its activity again
    max_event_id = max(1, min(max_event_id, len(history)))
    if isinstance(history[max_event_id - 1], CLOSING_EVENT_TYPES):
        max_event_id -= 1
    for event in history[max_event_id:]:
        if isinstance(event, events.DecisionTaskStarted):
            break
        if isinstance(event, events.DecisionEvent) or (
            isinstance(event, events.ExternalFailureEvent) and not event.initiated_event_id
        ):
            return min(max_event_id, event.decision_task_completed_event_id - 1)
    return max_event_id


@dataclass(slots=True)
class PendingOperations:
    """The operations that a history prefix leaves open. An `int` key is the opening event's id."""

    activities: dict[int, events.ActivityTaskScheduled] = field(default_factory=dict)
    timers: dict[int, events.TimerStarted] = field(default_factory=dict)
    external_requests: dict[int, events.InitiatedEvent] = field(default_factory=dict)
    updates: dict[str, events.WorkflowUpdateAccepted] = field(default_factory=dict)
    scheduled_decision_event_ids: list[int] = field(default_factory=list)
    started_decision: events.DecisionTaskStarted | None = None
    previous_started_event_id: int = 0  # the started event id of the last completed decision task
    started_events: dict[int, AnyEvent] = field(default_factory=dict)  # of activities and children
    cancel_event_ids: dict[str, int] = field(default_factory=dict)  # by activity id
    scheduling_run_ids: dict[int, str] = field(default_factory=dict)  # the run that first opened it


def find_pending_operations(history: list[AnyEvent]) -> PendingOperations:
    pending, run_id = PendingOperations(), ""
    for event in history:
        match event:
            case events.WorkflowExecutionStarted() | events.WorkflowExecutionForked():
                run_id = event.run_id
            case events.DecisionTaskScheduled():
                pending.scheduled_decision_event_ids.append(event.id)
            case events.DecisionTaskStarted():
                pending.scheduled_decision_event_ids.remove(event.scheduled_event_id)
                pending.started_decision = event
            case events.DecisionTaskCompleted():
                pending.started_decision = None
                pending.previous_started_event_id = event.started_event_id
            case events.DecisionTaskDiscarded() | events.DecisionTaskTimedOut():
                pending.started_decision = None
            case events.ActivityTaskScheduled():
                pending.activities[event.id] = event
                pending.scheduling_run_ids[event.id] = run_id
                pending.cancel_event_ids.pop(event.activity_id, None)
            case events.ActivityTaskStarted():
                pending.started_events[event.scheduled_event_id] = event
            case events.ActivityTaskCancelRequested():
                pending.cancel_event_ids[event.activity_id] = event.id
            case events.ActivityTaskClosed():
                del pending.activities[event.scheduled_event_id]
            case events.TimerStarted():
                pending.timers[event.id] = event
            case events.TimerFired() | events.TimerCanceled():
                del pending.timers[event.started_event_id]
            case events.WorkflowUpdateAccepted():
                pending.updates[event.update_id] = event
            case events.WorkflowUpdateCompleted():
                pending.updates.pop(event.update_id, None)
            case events.InitiatedEvent():
                pending.external_requests[event.id] = event
                pending.scheduling_run_ids[event.id] = run_id
            case events.ChildWorkflowExecutionStarted():
                pending.started_events[event.initiated_event_id] = event
            case events.ExternalResultEvent():
                pending.external_requests.pop(event.initiated_event_id, None)
    return pending
