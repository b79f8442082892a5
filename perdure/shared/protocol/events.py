"""History events, with SWF's names and back-references. Tags and field names are stored.

Each decision is recorded as exactly one event, in the order of the decisions, between its task's
`DecisionTaskCompleted` and the next `DecisionTaskStarted`. That event is a `DecisionEvent`, or an
`ExternalFailureEvent` whose `initiated_event_id` is 0.
"""

from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from perdure.shared.protocol import value_types
from perdure.shared.protocol.attributes import StoredAttributes
from perdure.shared.protocol.value_types import FailureInfo, ParentRef, Payload, RunRef, RunSpec

# Under version 2, a return and continue-as-new wait for handlers, and the guard rejects more calls.
REPLAY_RULES_VERSION = 2
# A run starts with the oldest version, so that any decider can take it. Its first decision then
# fixes the version: 2 if `DecisionTaskCompleted` names a build, which release 0.1.0 never does.
MIN_REPLAY_RULES_VERSION = 1


class Event(Struct, tag=True, tag_field="type", omit_defaults=True, gc=False):
    id: int
    time_ms: int

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.time_ms / 1000, UTC)


class DecisionEvent(Event):
    """Base of the events that record a decision."""

    decision_task_completed_event_id: int


# Run lifecycle


class WorkflowExecutionStarted(Event, tag="WorkflowExecutionStarted"):
    workflow_id: str
    run_id: str  # in a fork, the source's, so that random numbers and idempotency keys replay
    workflow: RunSpec
    rules: int  # the oldest version of the replay rules that the run can use
    input: Payload | None = None
    parent: ParentRef | None = None
    continued_execution_run_id: str | None = None
    actor: str | None = None


class WorkflowExecutionCompleted(DecisionEvent, tag="WorkflowExecutionCompleted"):
    result: Payload | None = None


class WorkflowExecutionFailed(DecisionEvent, tag="WorkflowExecutionFailed"):
    failure: FailureInfo


class WorkflowExecutionCanceled(DecisionEvent, tag="WorkflowExecutionCanceled"):
    details: Payload | None = None


class WorkflowExecutionContinuedAsNew(DecisionEvent, tag="WorkflowExecutionContinuedAsNew"):
    new_execution_run_id: str
    workflow: RunSpec
    input: Payload | None = None


class WorkflowExecutionTerminated(Event, tag="WorkflowExecutionTerminated"):
    child_policy: value_types.ClosePolicy | None = None
    reason: str | None = None
    details: Payload | None = None
    cause: str | None = None
    actor: str | None = None


class WorkflowExecutionTimedOut(Event, tag="WorkflowExecutionTimedOut"):
    child_policy: value_types.ClosePolicy | None = None


class WorkflowExecutionCancelRequested(Event, tag="WorkflowExecutionCancelRequested"):
    cause: str | None = None
    external: ParentRef | None = None
    actor: str | None = None


class WorkflowExecutionForked(Event, tag="WorkflowExecutionForked"):
    """The earlier events were copied from `source`. The later ones belong to the run named here."""

    source: RunRef
    workflow_id: str
    run_id: str
    actor: str | None = None
    digest_key: Payload | None = None  # as in `Fork`


class WorkflowExecutionPaused(Event, tag="WorkflowExecutionPaused"):
    actor: str | None = None


class WorkflowExecutionResumed(Event, tag="WorkflowExecutionResumed"):
    """Ends a pause or, with `cause`, a retry backoff: 0.1.0 could not decode another event type."""

    actor: str | None = None
    cause: Literal["RETRY_NOW"] | None = None


class WorkflowTagsSet(DecisionEvent, tag="WorkflowTagsSet"):
    tags: tuple[str, ...]


class WorkflowAttributesSet(DecisionEvent, tag="WorkflowAttributesSet"):
    attributes: StoredAttributes  # all of the run's


class MarkerRecorded(DecisionEvent, tag="MarkerRecorded"):
    marker_name: str
    details: Payload | None = None


class DecisionFailed(DecisionEvent):
    """Base of the events that record a decision that could not be applied."""

    cause: str


class CompleteWorkflowExecutionFailed(DecisionFailed, tag="CompleteWorkflowExecutionFailed"):
    pass


class FailWorkflowExecutionFailed(DecisionFailed, tag="FailWorkflowExecutionFailed"):
    pass


class CancelWorkflowExecutionFailed(DecisionFailed, tag="CancelWorkflowExecutionFailed"):
    pass


class ContinueAsNewWorkflowExecutionFailed(
    DecisionFailed, tag="ContinueAsNewWorkflowExecutionFailed"
):
    pass


# Decision tasks


class DecisionTaskScheduled(Event, tag="DecisionTaskScheduled"):
    # Set only while a task list chosen by an SWF decider overrides the run's.
    queue: str | None = None
    queue_timeout_ms: int | None = None


class DecisionTaskStarted(Event, tag="DecisionTaskStarted"):
    """Ends the events of one activation, if the task completes. `workflow.now()` is its time."""

    scheduled_event_id: int
    identity: str | None = None


class DecisionTaskCompleted(Event, tag="DecisionTaskCompleted"):
    scheduled_event_id: int
    started_event_id: int
    execution_context: Payload | None = None
    queue: str | None = None
    queue_timeout_ms: int | None = None
    build: str | None = None  # the key of the deciding build, if it differs from the previous one


class DecisionTaskTimedOut(Event, tag="DecisionTaskTimedOut"):
    scheduled_event_id: int
    started_event_id: int


class DecisionTaskDiscarded(Event, tag="DecisionTaskDiscarded"):
    """The task's decisions were not applied, so the next decision task gets its events again."""

    scheduled_event_id: int
    started_event_id: int
    cause: str


# Activities


class ActivityTaskScheduled(DecisionEvent, tag="ActivityTaskScheduled"):
    activity_id: str
    activity: value_types.ActivitySpec
    input: Payload | None = None
    control: Payload | None = None


class ScheduleActivityTaskFailed(DecisionFailed, tag="ScheduleActivityTaskFailed"):
    activity_id: str
    activity: value_types.ActivitySpec


class ActivityTaskStarted(Event, tag="ActivityTaskStarted"):
    """Recorded for the first attempt, and for any that sets `input`.

    The closing event summarizes the other attempts.
    """

    scheduled_event_id: int
    identity: str | None = None
    early_ms: int = 0  # the start's reporting delay: the attempt started at `time_ms - early_ms`
    input: Payload | None = None  # as `OpenActivity.completed_input`


class RetrySummary(Struct, omit_defaults=True, gc=False):
    """The `retried` field of an activity's closing event, which is set if it was retried."""

    attempts: int
    first_failure: FailureInfo | None = None
    latest_failure: FailureInfo | None = None
    identity: str | None = None  # the worker of the last attempt
    started_ms: int = 0  # the start time of the last attempt


class ActivityTaskClosed(Event):
    scheduled_event_id: int
    started_event_id: int  # 0 if it never started


class ActivityTaskCompleted(ActivityTaskClosed, tag="ActivityTaskCompleted"):
    result: Payload | None = None
    retried: RetrySummary | None = None


class ActivityTaskFailed(ActivityTaskClosed, tag="ActivityTaskFailed"):
    failure: FailureInfo
    retried: RetrySummary | None = None


class ActivityTaskTimedOut(ActivityTaskClosed, tag="ActivityTaskTimedOut"):
    timeout_type: value_types.TimeoutType
    details: Payload | None = None
    retried: RetrySummary | None = None


class ActivityTaskCanceled(ActivityTaskClosed, tag="ActivityTaskCanceled"):
    latest_cancel_requested_event_id: int = 0
    details: Payload | None = None


class ActivityTaskCancelRequested(DecisionEvent, tag="ActivityTaskCancelRequested"):
    activity_id: str


class RequestCancelActivityTaskFailed(DecisionFailed, tag="RequestCancelActivityTaskFailed"):
    activity_id: str


class ScheduleLambdaFunctionFailed(DecisionFailed, tag="ScheduleLambdaFunctionFailed"):
    function_id: str
    name: str


# Timers


class TimerStarted(DecisionEvent, tag="TimerStarted"):
    timer_id: str
    start_to_fire_ms: int
    control: Payload | None = None


class StartTimerFailed(DecisionFailed, tag="StartTimerFailed"):
    timer_id: str


class TimerFired(Event, tag="TimerFired"):
    timer_id: str
    started_event_id: int


class TimerCanceled(DecisionEvent, tag="TimerCanceled"):
    timer_id: str
    started_event_id: int


class CancelTimerFailed(DecisionFailed, tag="CancelTimerFailed"):
    timer_id: str


# Signals and updates


class WorkflowExecutionSignaled(Event, tag="WorkflowExecutionSignaled"):
    signal_name: str
    input: Payload | None = None
    request_id: str | None = None
    external: ParentRef | None = None
    context: Payload | None = None
    actor: str | None = None


class WorkflowUpdateAccepted(DecisionEvent, tag="WorkflowUpdateAccepted"):
    update_id: str
    name: str
    input: Payload | None = None
    context: Payload | None = None
    actor: str | None = None


class WorkflowUpdateCompleted(DecisionEvent, tag="WorkflowUpdateCompleted"):
    update_id: str
    result: Payload | None = None
    failure: FailureInfo | None = None


# Child and external workflows


class InitiatedEvent(DecisionEvent):
    """Base of the events that record a request to the workflow `workflow_id`."""

    workflow_id: str


class ExternalResultEvent(Event):
    """Base of the events that resolve an `InitiatedEvent`."""

    initiated_event_id: int


class ExternalFailureEvent(ExternalResultEvent):
    """If `initiated_event_id` is 0, the decision was rejected and this event is its only record."""

    decision_task_completed_event_id: int
    workflow_id: str
    cause: str


class StartChildWorkflowExecutionInitiated(
    InitiatedEvent, tag="StartChildWorkflowExecutionInitiated"
):
    workflow: RunSpec
    input: Payload | None = None
    on_parent_close: value_types.ClosePolicy = "terminate"
    control: Payload | None = None


class StartChildWorkflowExecutionFailed(
    ExternalFailureEvent, tag="StartChildWorkflowExecutionFailed"
):
    workflow: RunSpec
    control: Payload | None = None


class ChildWorkflowExecutionStarted(ExternalResultEvent, tag="ChildWorkflowExecutionStarted"):
    execution: RunRef


class ChildClosedEvent(ExternalResultEvent):
    """Also resolves `AwaitExternalWorkflowExecutionInitiated`, with `started_event_id` 0."""

    started_event_id: int
    execution: RunRef


class ChildWorkflowExecutionCompleted(ChildClosedEvent, tag="ChildWorkflowExecutionCompleted"):
    result: Payload | None = None


class ChildWorkflowExecutionFailed(ChildClosedEvent, tag="ChildWorkflowExecutionFailed"):
    failure: FailureInfo


class ChildWorkflowExecutionCanceled(ChildClosedEvent, tag="ChildWorkflowExecutionCanceled"):
    details: Payload | None = None


class ChildWorkflowExecutionTerminated(ChildClosedEvent, tag="ChildWorkflowExecutionTerminated"):
    reason: str | None = None


class ChildWorkflowExecutionTimedOut(ChildClosedEvent, tag="ChildWorkflowExecutionTimedOut"):
    pass


class AwaitExternalWorkflowExecutionInitiated(
    InitiatedEvent, tag="AwaitExternalWorkflowExecutionInitiated"
):
    pass


class AwaitExternalWorkflowExecutionFailed(
    ExternalFailureEvent, tag="AwaitExternalWorkflowExecutionFailed"
):
    pass


class SignalExternalWorkflowExecutionInitiated(
    InitiatedEvent, tag="SignalExternalWorkflowExecutionInitiated"
):
    signal_name: str
    input: Payload | None = None
    run_id: str | None = None
    control: Payload | None = None
    context: Payload | None = None


class SignalExternalWorkflowExecutionFailed(
    ExternalFailureEvent, tag="SignalExternalWorkflowExecutionFailed"
):
    run_id: str | None = None
    control: Payload | None = None


class ExternalWorkflowExecutionSignaled(
    ExternalResultEvent, tag="ExternalWorkflowExecutionSignaled"
):
    execution: RunRef


class RequestCancelExternalWorkflowExecutionInitiated(
    InitiatedEvent, tag="RequestCancelExternalWorkflowExecutionInitiated"
):
    run_id: str | None = None
    control: Payload | None = None


class RequestCancelExternalWorkflowExecutionFailed(
    ExternalFailureEvent, tag="RequestCancelExternalWorkflowExecutionFailed"
):
    run_id: str | None = None
    control: Payload | None = None


class ExternalWorkflowExecutionCancelRequested(
    ExternalResultEvent, tag="ExternalWorkflowExecutionCancelRequested"
):
    execution: RunRef


type AnyEvent = (
    WorkflowExecutionStarted
    | WorkflowExecutionCompleted
    | WorkflowExecutionFailed
    | WorkflowExecutionCanceled
    | WorkflowExecutionContinuedAsNew
    | WorkflowExecutionTerminated
    | WorkflowExecutionTimedOut
    | WorkflowExecutionCancelRequested
    | WorkflowExecutionForked
    | WorkflowExecutionPaused
    | WorkflowExecutionResumed
    | WorkflowTagsSet
    | WorkflowAttributesSet
    | MarkerRecorded
    | CompleteWorkflowExecutionFailed
    | FailWorkflowExecutionFailed
    | CancelWorkflowExecutionFailed
    | ContinueAsNewWorkflowExecutionFailed
    | DecisionTaskScheduled
    | DecisionTaskStarted
    | DecisionTaskCompleted
    | DecisionTaskTimedOut
    | DecisionTaskDiscarded
    | ActivityTaskScheduled
    | ScheduleActivityTaskFailed
    | ActivityTaskStarted
    | ActivityTaskCompleted
    | ActivityTaskFailed
    | ActivityTaskTimedOut
    | ActivityTaskCanceled
    | ActivityTaskCancelRequested
    | RequestCancelActivityTaskFailed
    | ScheduleLambdaFunctionFailed
    | TimerStarted
    | StartTimerFailed
    | TimerFired
    | TimerCanceled
    | CancelTimerFailed
    | WorkflowExecutionSignaled
    | WorkflowUpdateAccepted
    | WorkflowUpdateCompleted
    | StartChildWorkflowExecutionInitiated
    | StartChildWorkflowExecutionFailed
    | ChildWorkflowExecutionStarted
    | ChildWorkflowExecutionCompleted
    | ChildWorkflowExecutionFailed
    | ChildWorkflowExecutionCanceled
    | ChildWorkflowExecutionTerminated
    | ChildWorkflowExecutionTimedOut
    | AwaitExternalWorkflowExecutionInitiated
    | AwaitExternalWorkflowExecutionFailed
    | SignalExternalWorkflowExecutionInitiated
    | SignalExternalWorkflowExecutionFailed
    | ExternalWorkflowExecutionSignaled
    | RequestCancelExternalWorkflowExecutionInitiated
    | RequestCancelExternalWorkflowExecutionFailed
    | ExternalWorkflowExecutionCancelRequested
)

encode_event = msgspec.msgpack.Encoder().encode
decode_event = msgspec.msgpack.Decoder[AnyEvent](AnyEvent).decode
