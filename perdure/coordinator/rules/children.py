"""Decisions about child and external workflows, and the replies and notifications that follow."""

from itertools import takewhile

from msgspec.structs import replace

from perdure.coordinator.rules import reusable_results
from perdure.coordinator.rules.decision_scheduling import schedule_decision_task
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import decisions, events, requests, value_types
from perdure.shared.protocol.decisions import RequestCancelExternalWorkflowExecution
from perdure.shared.protocol.events import InitiatedEvent, StartChildWorkflowExecutionInitiated
from perdure.shared.protocol.messages import OutboxAck
from perdure.shared.protocol.requests import Reply, SubscribeToCompletion
from perdure.shared.protocol.state import OpenChild, OutboxEntry
from perdure.shared.protocol.value_types import ClosePolicy, IfExists, ParentRef, RunRef, Status

ID_IN_USE_CAUSE = "WORKFLOW_ALREADY_RUNNING"


def start_child(
    state: MutableState, decision: decisions.StartChildWorkflowExecution, completed_event_id: int
) -> None:
    child_id, spec, policy = decision.workflow_id, decision.workflow, decision.on_parent_close
    fields = child_id, spec, decision.input, policy, decision.control
    event = state.add_event(StartChildWorkflowExecutionInitiated, completed_event_id, *fields)
    child = _add_child(state, event, state.run.run_id, policy, decision.ignores_start)
    rerun = decision.rerun
    if state.run.forked_from is not None:
        call_hash = reusable_results.hash_call(spec, decision.input_digest or decision.input)
        reused_event = state.take_reusable_result(call_hash)
        if type(reused_event) is events.ChildWorkflowExecutionCompleted:
            outcome = value_types.Outcome(Status.COMPLETED, reused_event.result)
            _record_child_close(state, child, reused_event.execution.run_id, outcome)
            return
        if state.take_reusable_result(reusable_results.build_child_id_key(child_id)):
            rerun = True
    if decision.is_id_archived and not rerun:
        state.remove_item(child)
        failure = event.id, completed_event_id, child_id, ID_IN_USE_CAUSE
        state.add_event(events.StartChildWorkflowExecutionFailed, *failure, spec, decision.control)
        schedule_decision_task(state)
    else:
        _send_request(state, event, state.run.run_id, "rerun" if rerun else "fail")


def await_external_workflow(
    state: MutableState, decision: decisions.AwaitExternalWorkflowExecution, completed_event_id: int
) -> None:
    cls = events.AwaitExternalWorkflowExecutionInitiated
    event = state.add_event(cls, completed_event_id, decision.workflow_id)
    _send_request(state, event, state.run.run_id)


def signal_external_workflow(
    state: MutableState, signal: decisions.SignalExternalWorkflowExecution, completed_event_id: int
) -> None:
    cls = events.SignalExternalWorkflowExecutionInitiated
    fields = signal.workflow_id, signal.signal_name, signal.input, signal.run_id, signal.control
    event = state.add_event(cls, completed_event_id, *fields, signal.context)
    _send_request(state, event, state.run.run_id)


def cancel_external_workflow(
    state: MutableState, cancel: RequestCancelExternalWorkflowExecution, completed_event_id: int
) -> None:
    cls = events.RequestCancelExternalWorkflowExecutionInitiated
    fields = cancel.workflow_id, cancel.run_id, cancel.control
    _send_request(state, state.add_event(cls, completed_event_id, *fields), state.run.run_id)


def reopen_request(
    state: MutableState,
    event: InitiatedEvent,
    scheduling_run_id: str,
    started_event: events.AnyEvent | None,
    owns_children: bool,
) -> None:
    """Resumes a request of a fork's source under its original id, so that it takes effect once."""
    if not isinstance(event, StartChildWorkflowExecutionInitiated):
        _send_request(state, event, scheduling_run_id)
        return
    policy = event.on_parent_close if owns_children else "abandon"
    child = _add_child(state, event, scheduling_run_id, policy)
    if isinstance(started_event, events.ChildWorkflowExecutionStarted):
        state.set_child_started(child, started_event.execution.run_id, started_event.id)
    else:
        _send_request(state, event, scheduling_run_id)
    ref, completed_id = child.parent_ref, event.decision_task_completed_event_id
    request = SubscribeToCompletion(state.context.runtime.generate_id(), child.workflow_id, ref)
    state.add_item(OutboxEntry(state.allocate_key(), 0, request, ref, completed_id))


def subscribe_again(state: MutableState, child: OpenChild) -> None:
    """The reply has the outcome if its notification was lost, or says that the child is gone."""
    if _is_current_run(state, ref := child.parent_ref):
        request_id, start_id = state.context.runtime.generate_id(), child.start_request_id or None
        request = SubscribeToCompletion(request_id, child.workflow_id, ref, start_id)
        state.add_item(OutboxEntry(state.allocate_key(), 0, request, ref))


def apply_close_policy(state: MutableState, child: OpenChild, policy: ClosePolicy | None) -> None:
    """`policy` is the closing run's policy for all of its children, if it has one."""
    state.remove_item(child)
    request_id = state.context.runtime.generate_id()
    child_id, start_id = child.workflow_id, child.start_request_id
    match state.semantics.get_close_policy(child, policy):
        case "terminate":
            has_reason = state.semantics.records_parent_close_reason
            reason = f"its parent, {state.workflow_id}, ended" if has_reason else None
            terminate = requests.Terminate(request_id, child_id, reason, start_request_id=start_id)
            state.enqueue_request(terminate)
        case "cancel":
            state.enqueue_request(requests.Cancel(request_id, child_id, start_request_id=start_id))


def handle_completion(
    state: MutableState, sender: str, request: requests.CompletionNotification
) -> Reply:
    if child := state.find_item(OpenChild, request.subscriber_ref):
        _record_child_close(state, child, request.closed_run_id, request.outcome)
    return Reply(request.request_id)


def handle_outbox_ack(state: MutableState, ack: OutboxAck) -> None:
    replies = {reply.request_id: reply for reply in ack.replies}
    entries = state.outbox.entries.get(ack.target, {}).values()
    acknowledged = list(takewhile(lambda entry: entry.request.request_id in replies, entries))
    for entry in acknowledged:
        state.remove_item(entry)
        if entry.initiated_ref is not None:
            _apply_reply(state, entry, entry.initiated_ref, replies[entry.request.request_id])
    if acknowledged:
        state.outbox.acknowledge_batch(ack.target)


def _add_child(
    state: MutableState,
    event: StartChildWorkflowExecutionInitiated,
    scheduling_run_id: str,
    policy: ClosePolicy,
    ignores_start: bool = False,
) -> OpenChild:
    key, ref = state.allocate_key(), ParentRef(state.workflow_id, state.run.run_id, event.id)
    request_id = f"{scheduling_run_id}.{event.id}"
    fields = event.workflow_id, ref, request_id, event.workflow.name, policy
    child = OpenChild(key, 0, *fields, ignores_start=ignores_start)
    state.add_item(child)
    return child


def _send_request(
    state: MutableState, event: InitiatedEvent, scheduling_run_id: str, if_exists: IfExists = "fail"
) -> None:
    ref = ParentRef(state.workflow_id, state.run.run_id, event.id)
    request_id, target = f"{scheduling_run_id}.{event.id}", event.workflow_id
    request: requests.AnyRequest
    match event:
        case events.StartChildWorkflowExecutionInitiated():
            spec, parent = event.workflow, state.run.workflow
            if parent.trace or parent.context:
                spec = replace(spec, trace=parent.trace, context=spec.context or parent.context)
            request = requests.Start(request_id, target, spec, event.input, if_exists, parent=ref)
        case events.AwaitExternalWorkflowExecutionInitiated():
            state.add_item(OpenChild(state.allocate_key(), 0, target, ref))
            request = SubscribeToCompletion(request_id, target, ref)
        case events.SignalExternalWorkflowExecutionInitiated(signal_name=name):
            fields = name, event.input, event.run_id, ref
            request = requests.Signal(request_id, target, *fields, context=event.context)
        case events.RequestCancelExternalWorkflowExecutionInitiated():
            is_restricted = state.semantics.restricts_cancel_to_own_child
            child = state.find_item(OpenChild, target) if is_restricted else None
            start_id = child.start_request_id if child else None
            request = requests.Cancel(request_id, target, event.run_id, ref, start_id)
    completed_id, control = event.decision_task_completed_event_id, getattr(event, "control", None)
    state.add_item(OutboxEntry(state.allocate_key(), 0, request, ref, completed_id, control))


def _apply_reply(state: MutableState, entry: OutboxEntry, ref: ParentRef, reply: Reply) -> None:
    request, run_id, child = entry.request, reply.run_id or "", None
    if isinstance(request, requests.Start | SubscribeToCompletion):
        child = state.find_item(OpenChild, ref)
        if child is None:
            return
        if reply.error_code is None:
            _record_child_start(state, child, run_id)
            if reply.outcome is not None:
                _record_child_close(state, child, run_id, reply.outcome)
            return
        state.remove_item(child)
    if not _is_current_run(state, ref):
        return
    initiated_id = ref.initiated_event_id
    success = initiated_id, RunRef(request.workflow_id, run_id)
    is_start = isinstance(request, requests.Start)
    cause = ID_IN_USE_CAUSE if is_start else "UNKNOWN_EXTERNAL_WORKFLOW_EXECUTION"
    if reply.error_code is requests.ErrorCode.REJECTED:
        cause = "NO_HANDLER_ACCEPTS_IT"
    failure = initiated_id, entry.decision_task_completed_event_id, request.workflow_id, cause
    match request:
        case SubscribeToCompletion() if child and child.close_policy:
            fields = initiated_id, child.started_event_id, RunRef(child.workflow_id, child.run_id)
            reason = "it has been deleted, or was lost when its shard of the store rolled back"
            state.add_event(events.ChildWorkflowExecutionTerminated, *fields, reason)
        case requests.Start(workflow=spec):
            state.add_event(events.StartChildWorkflowExecutionFailed, *failure, spec, entry.control)
        case requests.Signal() if reply.error_code is None:
            state.add_event(events.ExternalWorkflowExecutionSignaled, *success)
        case requests.Signal():
            details = request.run_id, entry.control
            state.add_event(events.SignalExternalWorkflowExecutionFailed, *failure, *details)
        case requests.Cancel() if reply.error_code is None:
            state.add_event(events.ExternalWorkflowExecutionCancelRequested, *success)
        case requests.Cancel():
            details = request.run_id, entry.control
            state.add_event(events.RequestCancelExternalWorkflowExecutionFailed, *failure, *details)
        case _:
            state.add_event(events.AwaitExternalWorkflowExecutionFailed, *failure)
    schedule_decision_task(state)


def _record_child_start(state: MutableState, child: OpenChild, run_id: str) -> None:
    if child.run_id:
        return
    event_id = 0
    if child.close_policy is not None and _is_current_run(state, child.parent_ref):
        fields = child.parent_ref.initiated_event_id, RunRef(child.workflow_id, run_id)
        event_id = state.add_event(events.ChildWorkflowExecutionStarted, *fields).id
        # In any later decision, the code may have begun to wait for the start, to cancel the child.
        is_latest = state.run.previous_started_event_id < child.parent_ref.initiated_event_id
        if not (child.ignores_start and is_latest and state.decision_task is None):
            schedule_decision_task(state)
    state.set_child_started(child, run_id, event_id)


def _record_child_close(
    state: MutableState, child: OpenChild, run_id: str, outcome: value_types.Outcome
) -> None:
    _record_child_start(state, child, run_id)  # the notification can overtake the start's reply
    state.remove_item(child)
    if not _is_current_run(state, child.parent_ref):
        return
    execution = RunRef(child.workflow_id, run_id)
    fields = child.parent_ref.initiated_event_id, child.started_event_id, execution
    failure = outcome.failure or value_types.FailureInfo(outcome.status.value)
    match outcome.status:
        case Status.COMPLETED:
            state.add_event(events.ChildWorkflowExecutionCompleted, *fields, outcome.result)
        case Status.FAILED:
            state.add_event(events.ChildWorkflowExecutionFailed, *fields, failure)
        case Status.CANCELLED:
            state.add_event(events.ChildWorkflowExecutionCanceled, *fields, failure.details)
        case Status.TERMINATED:
            reason = failure.message or None
            state.add_event(events.ChildWorkflowExecutionTerminated, *fields, reason)
        case _:
            state.add_event(events.ChildWorkflowExecutionTimedOut, *fields)
    schedule_decision_task(state)


def _is_current_run(state: MutableState, ref: ParentRef) -> bool:
    return state.is_open and ref.run_id == state.run.run_id
