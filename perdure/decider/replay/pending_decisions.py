"""A decision that awaits its result, and the description that it shares with its event."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeGuard

from perdure.decider.source_locations import SourceLocation
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol import events as e
from perdure.shared.protocol.value_types import ActivitySpec, RunSpec

# Replay looks these markers up by name and does not match them, so a `patched` call can be removed.
PATCH_MARKER_PREFIX = "perdure:patch:"
REJECTED_SIGNAL_MARKER_PREFIX = "perdure:rejected-signal:"
INPUT_MARKER_PREFIX = "perdure:input:"
_LOOKUP_MARKER_PREFIXES = (PATCH_MARKER_PREFIX, REJECTED_SIGNAL_MARKER_PREFIX, INPUT_MARKER_PREFIX)

_ID_FIELDS = ("activity_id", "timer_id", "workflow_id")


class PendingDecision:
    __slots__ = (
        "cancelled_step",
        "child_started",
        "decision",
        "has_generated_id",
        "locations",
        "on_event",
        "records_variables",
        "result_event",
        "signature",
        "task",
        "waiters",
    )

    def __init__(
        self,
        decision: d.AnyDecision,
        on_event: Callable[[e.Event], None] | None = None,
        *,
        has_generated_id: bool = False,
        records_variables: bool = False,
        cancelled_step: PendingDecision | None = None,
    ) -> None:
        """Until its batch ends, replay can replace a generated id, and the id in its cancel."""
        self.decision = decision
        self.has_generated_id = has_generated_id
        self.records_variables = records_variables  # see `step_variables`
        self.cancelled_step = cancelled_step
        self.signature: Signature | None = None  # of the callee
        self.task: Any = None  # that made the decision; kept only until the batch ends
        self.locations: list[SourceLocation] | None = None  # set if replay matches it by content
        self.on_event = on_event
        self.result_event: e.Event | None = None
        self.child_started = False
        self.waiters: list[asyncio.Future[None]] = []

    def get_id(self) -> str:
        return get_step_id(self.decision)[1]

    def adopt_id(self, source: d.Decision | e.Event) -> None:
        setattr(self.decision, *get_step_id(source))

    def wait_for_event(self) -> asyncio.Future[None]:
        waiter: asyncio.Future[None] = asyncio.Future()
        self.waiters.append(waiter)
        return waiter

    def handle_event(self, event: e.Event) -> None:
        if type(event) is e.ChildWorkflowExecutionStarted:
            self.child_started = True
        else:
            self.result_event = event
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)
        self.waiters.clear()
        if self.on_event is not None:
            self.on_event(event)

    async def wait_ignoring_cancel(self, *, until_started: bool = False) -> None:
        """Waits for the result. The caller is already cancelled, and re-raises that afterwards."""
        while self.result_event is None and not (until_started and self.child_started):
            with suppress(asyncio.CancelledError):
                await self.wait_for_event()


# A decision can match a recorded event only if their descriptions are equal.
_FORMATTERS: dict[type, Callable[[Any], str]] = {
    d.ScheduleActivityTask: lambda step: f"activity {step.activity.name} (id {step.activity_id})",
    d.RequestCancelActivityTask: lambda step: f"a cancel of activity id {step.activity_id}",
    d.StartTimer: lambda step: f"timer {step.timer_id}",
    d.CancelTimer: lambda step: f"a cancel of timer {step.timer_id}",
    d.RecordMarker: lambda step: f"marker {step.marker_name}",
    d.SetTags: lambda step: "a change of tags",
    d.SetAttributes: lambda step: "a change of attributes",
    d.AcceptUpdate: lambda step: f"update {step.name} ({step.update_id})",
    d.CompleteUpdate: lambda step: (
        f"the {'failure' if step.failure else 'result'} of update {step.update_id}"
    ),
    d.StartChildWorkflowExecution: lambda step: f"child {step.workflow.name} ({step.workflow_id})",
    d.AwaitExternalWorkflowExecution: lambda step: f"the result of workflow {step.workflow_id}",
    d.SignalExternalWorkflowExecution: lambda step: f"a signal to workflow {step.workflow_id}",
    d.RequestCancelExternalWorkflowExecution: lambda step: (
        f"a cancel of workflow {step.workflow_id}"
    ),
    d.CompleteWorkflowExecution: lambda step: "the workflow's return",
    d.FailWorkflowExecution: lambda step: "the workflow's failure",
    d.CancelWorkflowExecution: lambda step: "the workflow's cancellation",
    d.ContinueAsNewWorkflowExecution: lambda step: "continue-as-new",
}
# The decision that each type of event records.
_DECISION_TYPES: dict[type, type] = {
    e.ActivityTaskScheduled: d.ScheduleActivityTask,
    e.ActivityTaskCancelRequested: d.RequestCancelActivityTask,
    e.TimerStarted: d.StartTimer,
    e.TimerCanceled: d.CancelTimer,
    e.MarkerRecorded: d.RecordMarker,
    e.WorkflowTagsSet: d.SetTags,
    e.WorkflowAttributesSet: d.SetAttributes,
    e.WorkflowUpdateAccepted: d.AcceptUpdate,
    e.WorkflowUpdateCompleted: d.CompleteUpdate,
    e.WorkflowExecutionCompleted: d.CompleteWorkflowExecution,
    e.WorkflowExecutionFailed: d.FailWorkflowExecution,
    e.WorkflowExecutionCanceled: d.CancelWorkflowExecution,
    e.WorkflowExecutionContinuedAsNew: d.ContinueAsNewWorkflowExecution,
} | {
    # SWF names the other events after their decision, as in `StartTimerFailed`.
    event_type: decision_type
    for decision_type in _FORMATTERS
    for suffix in ("Initiated", "Failed")
    if (event_type := getattr(e, decision_type.__name__ + suffix, None))
}
_FORMATTERS |= {event: _FORMATTERS[decision] for event, decision in _DECISION_TYPES.items()}


def is_lookup_marker(event: e.Event) -> TypeGuard[e.MarkerRecorded]:
    return type(event) is e.MarkerRecorded and event.marker_name.startswith(_LOOKUP_MARKER_PREFIXES)


def describe_step(step: d.Decision | e.Event) -> str:
    formatter = _FORMATTERS.get(type(step))
    return formatter(step) if formatter else type(step).__name__


def get_spec(step: d.Decision | e.Event) -> ActivitySpec | RunSpec | None:
    return getattr(step, "activity", None) or getattr(step, "workflow", None)


def get_step_id(step: d.Decision | e.Event) -> tuple[str, str]:
    """Returns the name and the value of the field that identifies an activity, timer or child."""
    return next(((f, getattr(step, f)) for f in _ID_FIELDS if hasattr(step, f)), ("", ""))
