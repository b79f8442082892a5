"""The events that close a run, and the `Outcome` that each one stands for."""

from perdure.shared.protocol import events
from perdure.shared.protocol.value_types import FailureInfo, Outcome, Status

CLOSING_EVENT_TYPES = (
    events.WorkflowExecutionCompleted,
    events.WorkflowExecutionFailed,
    events.WorkflowExecutionCanceled,
    events.WorkflowExecutionContinuedAsNew,
    events.WorkflowExecutionTerminated,
    events.WorkflowExecutionTimedOut,
)


def get_outcome(event: events.AnyEvent) -> Outcome:
    match event:
        case events.WorkflowExecutionCompleted():
            return Outcome(Status.COMPLETED, event.result)
        case events.WorkflowExecutionFailed():
            return Outcome(Status.FAILED, failure=event.failure)
        case events.WorkflowExecutionCanceled():
            return Outcome(Status.CANCELLED, failure=FailureInfo("Cancelled", "", event.details))
        case events.WorkflowExecutionTerminated():
            failure = FailureInfo("Terminated", event.reason or "", event.details)
            return Outcome(Status.TERMINATED, failure=failure)
        case events.WorkflowExecutionTimedOut():
            return Outcome(Status.TIMED_OUT)
    return Outcome(Status.CONTINUED)
