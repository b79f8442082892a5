"""The structural rules that hold for every history, whatever its workflow does."""

from perdure.shared.protocol import events
from perdure.shared.protocol.outcomes import get_outcome
from perdure.shared.protocol.value_types import OPEN_STATUSES

_RUN_CLOSING_EVENTS = (
    events.WorkflowExecutionCompleted,
    events.WorkflowExecutionFailed,
    events.WorkflowExecutionCanceled,
    events.WorkflowExecutionContinuedAsNew,
    events.WorkflowExecutionTerminated,
    events.WorkflowExecutionTimedOut,
)
_DECISION_TASK_CLOSING_EVENTS = (
    events.DecisionTaskCompleted,
    events.DecisionTaskDiscarded,
    events.DecisionTaskTimedOut,
)
_STEP_OPENING_EVENTS = (
    events.ActivityTaskScheduled,
    events.TimerStarted,
    events.StartChildWorkflowExecutionInitiated,
    events.AwaitExternalWorkflowExecutionInitiated,
    events.SignalExternalWorkflowExecutionInitiated,
    events.RequestCancelExternalWorkflowExecutionInitiated,
)
_STEP_STARTING_EVENTS = (events.ActivityTaskStarted, events.ChildWorkflowExecutionStarted)


def find_structure_errors(run, history):
    """Yields a description of each error, as a predicate whose subject is the run."""
    event_ids = [event.id for event in history]
    if event_ids != list(range(1, run.last_event_id + 1)):
        yield f"has the event ids {event_ids}, expected 1 to {run.last_event_id}"
        return
    start_ids = [event.id for event in history if type(event) is events.WorkflowExecutionStarted]
    if start_ids != [1]:
        yield f"has start events at {start_ids}, expected [1]"
    times_ms = [event.time_ms for event in history]
    if times_ms != sorted(times_ms):
        yield "has an event whose time_ms is less than that of the previous event"
    closing_ids = [event.id for event in history if isinstance(event, _RUN_CLOSING_EVENTS)]
    if closing_ids != ([] if run.status in OPEN_STATUSES else [len(history)]):
        yield f"is {run.status}, but has closing events at {closing_ids}"
    elif closing_ids and get_outcome(history[-1]).status is not run.status:
        yield f"is {run.status}, but ends with {history[-1].type}"
    yield from _find_decision_order_errors(history)


def _find_decision_order_errors(history):
    scheduled_id = started_id = completed_id = 0
    for event in history:
        if type(event) is events.DecisionTaskScheduled:
            is_in_order, scheduled_id = not scheduled_id, event.id
        elif type(event) is events.DecisionTaskStarted:
            is_in_order = not started_id and event.scheduled_event_id == scheduled_id
            scheduled_id, started_id, completed_id = 0, event.id, 0
        elif isinstance(event, _DECISION_TASK_CLOSING_EVENTS):
            is_in_order = event.started_event_id == started_id
            started_id, completed_id = 0, event.id
        else:
            is_decision = isinstance(event, events.DecisionEvent)
            is_in_order = not is_decision or event.decision_task_completed_event_id == completed_id
        if not is_in_order:
            yield f"has {event.type} out of order, at event {event.id}"


def find_duplicate_step_events(history):
    """Yields each event that starts or resolves a step that is not open, or starts one again."""
    open_ids, started_ids = set(), set()
    for event in history:
        if isinstance(event, _STEP_OPENING_EVENTS):
            open_ids.add(event.id)
        elif step_id := _get_opening_event_id(event):
            is_start = isinstance(event, _STEP_STARTING_EVENTS)
            may_repeat = not is_start or getattr(event, "input", None) is not None
            if step_id not in open_ids or (step_id in started_ids and not may_repeat):
                yield event
            (started_ids.add if is_start else open_ids.discard)(step_id)


def _get_opening_event_id(event):
    """Returns 0 if `event` neither starts nor resolves a step."""
    if isinstance(event, events.ActivityTaskStarted | events.ActivityTaskClosed):
        return event.scheduled_event_id
    if isinstance(event, events.TimerFired | events.TimerCanceled):
        return event.started_event_id
    return event.initiated_event_id if isinstance(event, events.ExternalResultEvent) else 0


def drop_copied_events(history):
    """Returns `history` without the events that a fork or a retry copied from its source run."""
    fork_ids = [event.id for event in history if type(event) is events.WorkflowExecutionForked]
    return history[max(fork_ids, default=0) :]
