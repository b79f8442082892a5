"""The decisions that a decider returns for a decision task. The coordinator applies them in order.

The decider chooses activity and timer ids, which must be unique among the run's open ones.
"""

from msgspec import Struct

from perdure.shared.protocol import value_types
from perdure.shared.protocol.attributes import StoredAttributes
from perdure.shared.protocol.streams import StreamChunk
from perdure.shared.protocol.value_types import ActivitySpec, FailureInfo, Payload, RunSpec


class Decision(Struct, tag=True, array_like=True, gc=False):
    pass


class ScheduleActivityTask(Decision, tag="ScheduleActivityTask"):
    activity_id: str
    activity: ActivitySpec
    input: Payload | None = None
    control: Payload | None = None
    input_digest: str | None = None  # as in `Fork`


class RequestCancelActivityTask(Decision, tag="RequestCancelActivityTask"):
    activity_id: str


class ScheduleLambdaFunction(Decision, tag="ScheduleLambdaFunction"):
    """Only SWF deciders send this decision, and it is always rejected."""

    function_id: str
    name: str


class StartTimer(Decision, tag="StartTimer"):
    timer_id: str
    start_to_fire_ms: int
    control: Payload | None = None


class CancelTimer(Decision, tag="CancelTimer"):
    timer_id: str


class RecordMarker(Decision, tag="RecordMarker"):
    marker_name: str
    details: Payload | None = None


class SetTags(Decision, tag="SetTags"):
    tags: tuple[str, ...]


class SetAttributes(Decision, tag="SetAttributes"):
    attributes: StoredAttributes  # all of the run's


class WriteStream(Decision, tag="WriteStream"):
    """Adds no event. A decider makes it only in a new batch, so replay does not repeat it."""

    chunk: StreamChunk


class AcceptUpdate(Decision, tag="AcceptUpdate"):
    update_id: str
    name: str
    input: Payload | None = None
    context: Payload | None = None


class CompleteUpdate(Decision, tag="CompleteUpdate"):
    update_id: str
    result: Payload | None = None
    failure: FailureInfo | None = None


class StartChildWorkflowExecution(Decision, tag="StartChildWorkflowExecution"):
    workflow_id: str
    workflow: RunSpec
    input: Payload | None = None
    on_parent_close: value_types.ClosePolicy = "terminate"
    control: Payload | None = None
    rerun: bool = False  # whether `workflow_id` may be that of a closed run
    ignores_start: bool = False  # the code that made the decision waits only for the outcome
    is_id_archived: bool = False  # an archived workflow has `workflow_id`
    input_digest: str | None = None  # as in `Fork`


class AwaitExternalWorkflowExecution(Decision, tag="AwaitExternalWorkflowExecution"):
    workflow_id: str


class SignalExternalWorkflowExecution(Decision, tag="SignalExternalWorkflowExecution"):
    workflow_id: str
    signal_name: str
    input: Payload | None = None
    run_id: str | None = None
    control: Payload | None = None
    context: Payload | None = None


class RequestCancelExternalWorkflowExecution(
    Decision, tag="RequestCancelExternalWorkflowExecution"
):
    workflow_id: str
    run_id: str | None = None
    control: Payload | None = None


class CloseDecision(Decision):
    """Base of the decisions that close the run. One must be the last decision of its task."""


class CompleteWorkflowExecution(CloseDecision, tag="CompleteWorkflowExecution"):
    result: Payload | None = None


class FailWorkflowExecution(CloseDecision, tag="FailWorkflowExecution"):
    failure: FailureInfo


class CancelWorkflowExecution(CloseDecision, tag="CancelWorkflowExecution"):
    details: Payload | None = None


class ContinueAsNewWorkflowExecution(CloseDecision, tag="ContinueAsNewWorkflowExecution"):
    workflow: RunSpec
    input: Payload | None = None
    # Signals to carry over to the new run. The decider lists those whose handlers have not started,
    # and the coordinator appends those recorded since the decision task started.
    unhandled_signals: tuple[value_types.SignalData, ...] = ()


class RejectDecision(Decision, tag="Refuse"):
    """Records `decision` as failed, for a `cause` that only the sender can detect."""

    decision: AnyDecision
    cause: str


type AnyDecision = (
    ScheduleActivityTask
    | RequestCancelActivityTask
    | ScheduleLambdaFunction
    | StartTimer
    | CancelTimer
    | RecordMarker
    | SetTags
    | SetAttributes
    | WriteStream
    | AcceptUpdate
    | CompleteUpdate
    | StartChildWorkflowExecution
    | AwaitExternalWorkflowExecution
    | SignalExternalWorkflowExecution
    | RequestCancelExternalWorkflowExecution
    | CompleteWorkflowExecution
    | FailWorkflowExecution
    | CancelWorkflowExecution
    | ContinueAsNewWorkflowExecution
    | RejectDecision
)
