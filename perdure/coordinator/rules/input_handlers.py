"""Maps each type of input to its rule, and deduplicates requests."""

from collections.abc import Callable
from typing import Any

from perdure.coordinator.internal_messages import (
    ExpireRecord,
    Input,
    LoadWorkflow,
    PrefetchedFork,
    TaskLost,
)
from perdure.coordinator.rules import (
    activities,
    attempts,
    children,
    closing,
    compatibility,
    decision_tasks,
    deduplication,
    deletion,
    dependencies,
    forks,
    limiter,
    operator_actions,
    queries,
    result_checks,
    run_permits,
    signals,
    standalone_tasks,
    starts,
    timers,
    updates,
    waiters,
)
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import messages, requests
from perdure.shared.protocol import state as records
from perdure.shared.protocol.messages import OutboxAck, OutboxBatch
from perdure.shared.protocol.requests import ChangeRequest, Reply, Request

type Handler[Result] = Callable[[MutableState, str, Any], Result]

_SIGNAL_CARRYING_TYPES = {requests.Start, requests.Signal, OutboxBatch}

_REQUEST_HANDLERS: dict[type, Handler[Reply | None]] = {
    PrefetchedFork: forks.handle_fork,
    requests.Start: starts.handle_start,
    requests.AwaitResult: waiters.handle_await,
    requests.Signal: signals.handle_signal,
    requests.Query: queries.handle_query,
    requests.Update: updates.handle_update,
    requests.AwaitUpdate: updates.handle_await,
    requests.Cancel: closing.handle_cancel,
    requests.Terminate: closing.handle_terminate,
    requests.Pause: operator_actions.handle_pause,
    requests.Resume: operator_actions.handle_resume,
    requests.RetryNow: operator_actions.handle_retry_now,
    requests.DeleteRun: deletion.handle_delete,
    requests.PackHistory: deletion.handle_pack,
    requests.IndexRun: deletion.handle_index,
    requests.ReportActivity: attempts.handle_report_by_token,
    requests.CheckResult: result_checks.handle_check,
    requests.ReportDecision: decision_tasks.handle_report_by_token,
    requests.SubscribeToCompletion: waiters.handle_subscription,
    requests.CompletionNotification: children.handle_completion,
    requests.AcquirePermit: limiter.handle_acquire,
    requests.GrantPermit: run_permits.handle_grant,
    requests.ReleasePermit: limiter.handle_release,
}
_ACTIVITY_HANDLERS: dict[type, Handler[None]] = {
    messages.AttemptResult: attempts.handle_result,
    messages.AttemptProgress: attempts.handle_progress,
    messages.AppendToStreams: attempts.handle_append,
    messages.ClaimRequest: attempts.handle_claim,
    messages.TaskRejected: attempts.handle_rejection,
    TaskLost: attempts.handle_task_lost,
}
_DECISION_TASK_HANDLERS: dict[type, Handler[None]] = {
    messages.DecisionTaskResult: decision_tasks.handle_result,
    messages.DecisionTaskFailure: decision_tasks.handle_failure,
    messages.AttemptResult: decision_tasks.handle_deferral,
    messages.ClaimRequest: decision_tasks.handle_claim,
    messages.TaskRejected: decision_tasks.handle_rejection,
    TaskLost: decision_tasks.handle_task_lost,
}
_DEADLINE_HANDLERS: dict[type, Callable[[Any, Any], None]] = {
    records.OpenTimer: timers.fire_timer,
    records.OpenActivity: activities.handle_deadline,
    records.OpenDecision: decision_tasks.handle_deadline,
    records.WorkflowTimeout: closing.time_out_workflow,
    records.RunPermit: run_permits.request_permit,
    records.Permit: limiter.return_rate_token,
}


def get_workflow_id(message: Input) -> str | None:
    """Returns the id of the workflow or limiter that the input is for, if it is for one."""
    if isinstance(message, (messages.TaskReport, TaskLost)):
        return message.task_token.workflow_id
    if isinstance(message, (Request, LoadWorkflow, ExpireRecord)):
        return message.workflow_id
    if type(message) is OutboxBatch:
        return message.target
    if type(message) is messages.QueryTaskReturned:
        return message.task.query.workflow_id
    return message.source if type(message) is OutboxAck else None


def apply_input(state: MutableState, sender: str, message: Input) -> None:
    if isinstance(message, (messages.TaskReport, TaskLost)):
        handlers = _ACTIVITY_HANDLERS if message.task_token.task_key else _DECISION_TASK_HANDLERS
        if handler := handlers.get(type(message)):
            handler(state, sender, message)
    elif isinstance(message, ExpireRecord):
        deduplication.expire_record(state, message)
    elif isinstance(message, LoadWorkflow):
        if message.retry_stuck:
            operator_actions.retry_on_new_decider(state)
        if message.check_dependencies:
            dependencies.check_dependencies(state)
    elif type(message) in _SIGNAL_CARRYING_TYPES and (
        state.deferred_inputs or signals.must_defer_signals(state)
    ):
        state.deferred_inputs.append((sender, message))
    elif isinstance(message, Request):
        _apply_request(state, sender, message)
    elif type(message) is OutboxBatch:
        _apply_outbox_batch(state, sender, message)
    elif type(message) is OutboxAck:
        children.handle_outbox_ack(state, message)
    elif type(message) is messages.QueryTaskReturned:
        compatibility.reroute_query(state, message)
    if (activity := state.run.workflow.activity) is not None and state.is_open:
        standalone_tasks.advance_task(state, activity)


def apply_deadlines(state: MutableState, limit: int) -> int:
    """Handles up to `limit` items that are due, and returns how many it handled."""
    for count in range(limit):
        item = state.find_next_due_item()
        if item is None or item.due_ms > state.context.now_ms:
            return count
        _DEADLINE_HANDLERS[type(item)](state, item)
        if (activity := state.run.workflow.activity) is not None and state.is_open:
            standalone_tasks.advance_task(state, activity)
    return limit


def _apply_request(state: MutableState, sender: str, request: Request) -> None:
    handler = _REQUEST_HANDLERS[type(request)]
    if isinstance(request, ChangeRequest):
        reply = deduplication.apply_client_request(state, sender, request, handler)
    else:
        reply = handler(state, sender, request)
    if reply is not None:
        state.send(sender, reply)


def _apply_outbox_batch(state: MutableState, sender: str, batch: OutboxBatch) -> None:
    if deduplication.is_expired(state, batch.tick):
        return
    replies = []
    for request in batch.requests:
        handler = _REQUEST_HANDLERS[type(request)]
        if isinstance(request, ChangeRequest):
            reply = deduplication.apply_outbox_request(state, batch.source, request, handler)
        else:
            reply = handler(state, batch.source, request)
        if reply is None:
            break  # the sender resends the batch from this request on
        replies.append(reply)
    state.send(sender, OutboxAck(batch.source, batch.target, replies))
