"""Describes the events that name an actor, for the list of who did what to a run."""

from msgspec import Struct

from perdure.shared.protocol import events

_ACTIONS_BY_TYPE: dict[type, str] = {
    events.WorkflowExecutionStarted: "start",
    events.WorkflowExecutionSignaled: "signal",
    events.WorkflowUpdateAccepted: "update",
    events.WorkflowExecutionPaused: "pause",
    events.WorkflowExecutionResumed: "resume",
    events.WorkflowExecutionForked: "fork",
    events.WorkflowExecutionCancelRequested: "cancel",
    events.WorkflowExecutionTerminated: "terminate",
}


class ActionRow(Struct, gc=False):
    event_id: int
    time_ms: int
    actor: str
    action: str
    name: str | None = None  # of the signal or the update


def build_action_row(event: events.AnyEvent, actor: str) -> ActionRow:
    row = ActionRow(event.id, event.time_ms, actor, _ACTIONS_BY_TYPE[type(event)])
    match event:
        case (
            events.WorkflowExecutionSignaled(signal_name=name)
            | events.WorkflowUpdateAccepted(name=name)
        ):
            row.name = name
        case events.WorkflowExecutionResumed(cause="RETRY_NOW"):
            row.action = "retry_now"
        case events.WorkflowExecutionForked() if event.source.workflow_id == event.workflow_id:
            row.action = "retry"
    return row
