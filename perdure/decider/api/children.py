"""Functions with which workflow code starts child workflows, and addresses workflows by id."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack, cast, get_args, overload

from msgspec.structs import replace

from perdure.decider.replay import payloads
from perdure.decider.replay.execution import get_current_execution
from perdure.decider.replay.pending_decisions import PendingDecision
from perdure.shared import definitions, errors
from perdure.shared.context_propagation import capture_context
from perdure.shared.definitions import Duration, Startable, WorkflowClass, WorkflowFunction
from perdure.shared.errors import ChildError
from perdure.shared.payloads.failures import decode_failure, summarize_failure
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol import events as e
from perdure.shared.protocol.attributes import AttributeValue, update_attributes
from perdure.shared.protocol.limits import check_name, check_priority, check_tags, check_workflow_id
from perdure.shared.protocol.value_types import ClosePolicy

ALREADY_RUNNING_CAUSE = "WORKFLOW_ALREADY_RUNNING"
UNKNOWN_WORKFLOW_CAUSE = "UNKNOWN_EXTERNAL_WORKFLOW_EXECUTION"
MAX_PARENT_ID_PREFIX_LENGTH = 200  # so a child's default id does not grow with nesting


class ChildOptions(TypedDict, total=False):
    id: str | None
    on_parent_close: ClosePolicy
    if_exists: Literal["fail", "rerun"]
    queue: str | None
    timeout: Duration | None
    priority: int | None
    tags: str | Sequence[str]
    attributes: Mapping[str, AttributeValue | None] | None
    limit: definitions.Limit | None


class Handle[R]:
    """Addresses a workflow by id, across continue-as-new."""

    def __init__(self, id: str, signature: Signature, start: PendingDecision | None = None) -> None:
        self.id = id
        self._signature = signature
        self._start_decision = start  # None unless this run started the workflow
        self._result_decision = start

    def __repr__(self) -> str:
        return f"<handle of workflow {self.id}>"

    @overload
    async def signal[*Ts](self, signal: definitions.SignalMethod[*Ts], /, *args: *Ts) -> None: ...
    @overload
    async def signal(self, signal: str, /, *args: Any) -> None: ...
    async def signal(self, signal: Any, /, *args: Any) -> None:  # type: ignore[misc]
        """Returns once the signal is recorded. Raises `ChildError` if the workflow is not open."""
        execution, handler = get_current_execution(), definitions.resolve_handler(signal, "signal")
        payload = payloads.encode_arguments(execution.buffer, handler.signature, args)
        execution.buffer.check_size(payload, f"the input of signal {handler.name}")
        decision = d.SignalExternalWorkflowExecution(self.id, handler.name, payload)
        decision.context = capture_context()
        pending = PendingDecision(decision)
        execution.buffer.add(pending, handler.signature)
        await pending.wait_for_event()
        if isinstance(event := pending.result_event, e.ExternalFailureEvent):
            raise _build_error(self.id, f"did not get signal {handler.name}", event)

    async def cancel(self) -> None:
        """Returns once the request is recorded. Does nothing for a child that has ended."""
        if self._start_decision and self._start_decision.result_event:
            return
        pending = PendingDecision(d.RequestCancelExternalWorkflowExecution(self.id))
        get_current_execution().buffer.add(pending)
        await pending.wait_for_event()
        if isinstance(pending.result_event, e.ExternalFailureEvent) and not self._start_decision:
            raise _build_error(self.id, "could not be cancelled", pending.result_event)

    async def result(self) -> R:
        """Raises `ChildError` if the workflow ends without a result."""
        execution, pending = get_current_execution(), self._result_decision
        if pending is None:
            decision = d.AwaitExternalWorkflowExecution(self.id)
            pending = self._result_decision = PendingDecision(decision)
            execution.buffer.add(pending)
        try:
            if pending.result_event is None:
                await pending.wait_for_event()
        except asyncio.CancelledError:
            # A timeout only ends the wait. A cancel of the whole run is propagated to the child.
            policy = getattr(pending.decision, "on_parent_close", "abandon")
            if execution.cancellation and policy != "abandon":
                await _cancel_child(pending)
            raise
        result: R = _decode_result(self.id, self._signature, pending.result_event)
        return result


@overload
def handle[*Ts, R](id: str, *, workflow: WorkflowFunction[*Ts, R]) -> Handle[R]: ...
@overload
def handle[*Ts, R](id: str, *, workflow: WorkflowClass[*Ts, R]) -> Handle[R]: ...
@overload
def handle(id: str, *, workflow: str | None = None) -> Handle[Any]: ...
def handle(id: str, *, workflow: Any = None) -> Handle[Any]:
    """Returns a handle to any workflow. `workflow` provides the type of its result."""
    check_workflow_id(id)
    return Handle(id, definitions.resolve_workflow(workflow or "a workflow").signature)


@overload
async def start_child[*Ts, R](
    workflow: WorkflowFunction[*Ts, R], /, *args: *Ts, **options: Unpack[ChildOptions]
) -> Handle[R]: ...
@overload
async def start_child[*Ts, R](
    workflow: WorkflowClass[*Ts, R], /, *args: *Ts, **options: Unpack[ChildOptions]
) -> Handle[R]: ...
@overload
async def start_child[R](
    workflow: Startable[R], /, **options: Unpack[ChildOptions]
) -> Handle[R]: ...
@overload
async def start_child(
    workflow: str, /, *args: Any, **options: Unpack[ChildOptions]
) -> Handle[Any]: ...
async def start_child(workflow: Any, /, *args: Any, **options: Any) -> Handle[Any]:  # type: ignore[misc]
    """Returns once the child exists. Raises `ChildError` if its id is in use."""
    signature, pending = _request_child_start(workflow, args, **options)
    try:
        await pending.wait_for_event()
    except asyncio.CancelledError:
        if options.get("on_parent_close") != "abandon":
            await _cancel_child(pending)
        raise
    if isinstance(pending.result_event, e.ExternalFailureEvent):
        _decode_result(pending.get_id(), signature, pending.result_event)
    return Handle(pending.get_id(), signature, pending)


@overload
async def run_child[*Ts, R](
    workflow: WorkflowFunction[*Ts, R], /, *args: *Ts, **options: Unpack[ChildOptions]
) -> R: ...
@overload
async def run_child[*Ts, R](
    workflow: WorkflowClass[*Ts, R], /, *args: *Ts, **options: Unpack[ChildOptions]
) -> R: ...
@overload
async def run_child[R](workflow: Startable[R], /, **options: Unpack[ChildOptions]) -> R: ...
@overload
async def run_child(workflow: str, /, *args: Any, **options: Unpack[ChildOptions]) -> Any: ...
async def run_child(workflow: Any, /, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
    """Starts a child and returns its result. Cancelling the call cancels the child."""
    signature, pending = _request_child_start(workflow, args, **options)
    decision = cast(d.StartChildWorkflowExecution, pending.decision)
    decision.ignores_start = True  # which saves a decision task
    try:
        while pending.result_event is None:
            await pending.wait_for_event()
    except asyncio.CancelledError:
        decision.ignores_start = False  # in case it is cancelled before the decision is sent
        await _cancel_child(pending)
        raise
    return _decode_result(pending.get_id(), signature, pending.result_event)


def _request_child_start(
    workflow: object,
    args: tuple[Any, ...],
    *,
    id: str | None = None,
    on_parent_close: ClosePolicy = "terminate",
    if_exists: str = "fail",
    queue: str | None = None,
    timeout: Duration | None = None,
    priority: int | None = None,
    tags: str | Sequence[str] = (),
    attributes: Mapping[str, AttributeValue | None] | None = None,
    limit: definitions.Limit | None = None,
) -> tuple[Signature, PendingDecision]:
    execution = get_current_execution()
    if on_parent_close not in (policies := get_args(ClosePolicy.__value__)):
        raise ValueError(f"on_parent_close must be one of {policies}, got {on_parent_close!r}")
    if if_exists not in ("fail", "rerun"):
        raise ValueError(f"a child's if_exists must be 'fail' or 'rerun', got {if_exists!r}")
    definition, args = definitions.prepare_start(workflow, args)
    spec = definition.spec
    if timeout is not None:
        spec = replace(spec, timeout_ms=definitions.to_ms("timeout", timeout, allow_zero=False))
    spec = replace(
        spec,
        queue=spec.queue if queue is None else check_name("a queue's name", queue),
        priority=spec.priority if priority is None else check_priority(priority),
        tags=check_tags(tags),
        attributes=() if attributes is None else update_attributes((), attributes),
        limit=definitions.check_limit(limit),
        context=execution.capture_changed_context(),
    )
    payload = payloads.encode_arguments(execution.buffer, definition.signature, args)
    execution.buffer.check_size(payload, f"the input of workflow {spec.name}", spec.name)
    has_generated_id = id is None
    if id is None:
        prefix = execution.workflow_id[:MAX_PARENT_ID_PREFIX_LENGTH]
        id = f"{prefix}/{execution.run_id}-{next(execution.buffer.child_ids)}"
    decision = d.StartChildWorkflowExecution(check_workflow_id(id), spec, payload, on_parent_close)
    decision.rerun = if_exists == "rerun"
    pending = PendingDecision(decision, has_generated_id=has_generated_id)
    pending.records_variables = queue is not None or spec.context is not None
    execution.buffer.add(pending, definition.signature)
    return definition.signature, pending


async def _cancel_child(pending: PendingDecision) -> None:
    decision = cast(d.StartChildWorkflowExecution, pending.decision)
    if get_current_execution().main.keeps_child(decision.on_parent_close):
        return
    # Until the start is confirmed, the id may belong to an unrelated workflow.
    await pending.wait_ignoring_cancel(until_started=True)
    if pending.result_event is None:
        cancel = d.RequestCancelExternalWorkflowExecution(pending.get_id())
        get_current_execution().buffer.add(PendingDecision(cancel))
        await pending.wait_ignoring_cancel()


def _build_error(workflow_id: str, description: str, event: e.ExternalFailureEvent) -> ChildError:
    reason = event.cause.lower().replace("_", " ")
    if event.cause == ALREADY_RUNNING_CAUSE:
        reason = "its id is taken"
    elif event.cause == UNKNOWN_WORKFLOW_CAUSE:
        needs_open = not isinstance(event, e.AwaitExternalWorkflowExecutionFailed)
        reason = f"no {'open ' * needs_open}workflow has that id"
    return ChildError(workflow_id, f"{description}: {reason}")


def _decode_result(workflow_id: str, signature: Signature, event: e.Event | None) -> Any:
    buffer = get_current_execution().buffer
    match event:
        case e.ChildWorkflowExecutionCompleted():
            return payloads.decode_result(buffer, event, signature)
        case e.ChildWorkflowExecutionFailed():
            payloads.report_failure_gaps(buffer, signature.name, event.failure)
            cause = decode_failure(event.failure)
            raise ChildError(workflow_id, f"failed: {summarize_failure(event.failure)}") from cause
        case e.ChildWorkflowExecutionCanceled():
            cancelled = errors.WorkflowCancelled(workflow_id)
            raise ChildError(workflow_id, "was cancelled") from cancelled
        case e.ChildWorkflowExecutionTerminated():
            terminated = errors.WorkflowTerminated(event.reason or workflow_id)
            raise ChildError(workflow_id, "was terminated") from terminated
        case e.ChildWorkflowExecutionTimedOut():
            raise ChildError(workflow_id, "timed out") from errors.WorkflowTimedOut(workflow_id)
        case e.StartChildWorkflowExecutionFailed():
            error = _build_error(workflow_id, "could not be started", event)
            is_duplicate = event.cause == ALREADY_RUNNING_CAUSE
            raise error from errors.AlreadyStarted(workflow_id) if is_duplicate else None
    assert isinstance(event, e.ExternalFailureEvent)
    raise _build_error(workflow_id, "could not be awaited", event)
