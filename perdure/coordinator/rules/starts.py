"""Starts a run, and applies `if_exists` when the workflow id is already in use."""

from msgspec.structs import replace

from perdure.coordinator.rules import (
    decision_scheduling,
    message_ids,
    replies,
    run_permits,
    signals,
    updates,
    waiters,
)
from perdure.coordinator.state import run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import keys, limits
from perdure.shared.protocol.events import MIN_REPLAY_RULES_VERSION, WorkflowExecutionStarted
from perdure.shared.protocol.id_conflicts import resolve_id_conflict
from perdure.shared.protocol.requests import ErrorCode, Reply, Request, Start, SubscribeToCompletion
from perdure.shared.protocol.state import CompletionSubscriber, Run, WorkflowTimeout
from perdure.shared.protocol.value_types import Payload, RunSpec


def handle_start(state: MutableState, sender: str, request: Start) -> Reply | None:
    request_id, parent = request.request_id, request.parent
    has_started_run = state.run.start_request_id == request_id
    if has_started_run and parent is not None and parent != state.run.parent:
        # A fork and its source both send this start, and the one that came first is the parent.
        subscription = SubscribeToCompletion(request_id, state.workflow_id, parent)
        return waiters.handle_subscription(state, sender, subscription)
    is_copy = has_started_run or state.get_saved_reply(request_id)
    if not is_copy and not message_ids.reply_if_duplicate(state, request):
        is_in_use = state.is_open or (state.exists and request.if_exists != "rerun")
        if rejection := (_join_existing_run if is_in_use else _start_new_run)(state, request):
            return rejection
    record = state.get_saved_reply(request_id)
    if record is not None and record.original_request_id is not None:
        return replace(record, saved_tick=None)
    run_id = (record or state.run).run_id
    if not request.wait:
        return Reply(request_id, run_id)
    return waiters.await_outcome(state, sender, request, run_id)


def generate_run_id(state: MutableState) -> str:
    return f"{state.context.runtime.random.getrandbits(64):016x}"


def open_run(
    state: MutableState, run: Run, input: Payload | None, actor: str | None = None
) -> None:
    run_transitions.begin_run(state, run)
    identity = state.workflow_id, run.run_id, run.workflow, MIN_REPLAY_RULES_VERSION
    fields = input, run.parent, run.continued_from, actor
    state.add_event(WorkflowExecutionStarted, *identity, *fields)


def start_workflow_timeout(state: MutableState) -> None:
    spec = state.run.workflow
    if spec.timeout_ms is not None:
        due_ms = state.context.now_ms + spec.delay_ms + spec.timeout_ms + 1
        state.add_item(WorkflowTimeout(state.allocate_key(), due_ms))


def reject_if_invalid(state: MutableState, request: Request, spec: RunSpec) -> Reply | None:
    priorities = limits.PRIORITY_RANGE
    if state.workflow_id.startswith(keys.LIMIT_PREFIX):
        message = f"workflow_id {state.workflow_id!r} must not start with NUL"
    elif spec.priority not in priorities:
        message = f"priority must be from {priorities[0]} to {priorities[-1]}, got {spec.priority}"
    else:
        return None
    return replies.reject_request(state, request, ErrorCode.INVALID, message)


def _join_existing_run(state: MutableState, request: Start) -> Reply | None:
    """An open run of the same type receives the start's message, whatever `if_exists` is."""
    spec = state.run.workflow
    same_type = request.workflow.name == spec.name and spec.activity is None
    if not (request.signal or request.update) or not (state.is_open and same_type):
        reply = resolve_id_conflict(request, state.run)
        if reply.error_code is not None:
            return reply
        state.save_reply(reply)  # once the id is free, a late copy would otherwise start a run
        return None
    if request.update and (rejection := updates.validate_update(state, request.update)):
        return replace(rejection, request_id=request.request_id)
    rejection = _reject_signal_if_unhandled(state, request, spec)
    if rejection := rejection or signals.reject_if_full(state, request):
        return rejection
    _add_message(state, request, request.request_id)
    replies.accept_request(state, request)
    return None


def _start_new_run(state: MutableState, request: Start) -> Reply | None:
    spec, parent, context = request.workflow, request.parent, state.context
    if parent is None and (rejection := replies.reject_if_store_full(state, request)):
        return rejection
    rejection = reject_if_invalid(state, request, spec)
    if rejection := rejection or _reject_signal_if_unhandled(state, request, spec):
        return rejection
    run_id, request_id = generate_run_id(state), request.request_id
    run = Run(state.workflow_id, run_id, spec, context.now_ms, request_id, parent=parent)
    open_run(state, run, request.input, request.actor)
    start_workflow_timeout(state)
    if parent is not None:
        state.add_item(CompletionSubscriber(state.allocate_key(), 0, parent))
    if spec.activity is not None:
        return None  # `standalone_tasks` schedules it
    run_permits.add_permit(state)
    if spec.delay_ms:
        decision_scheduling.schedule_delayed_task(state, spec.delay_ms)
    _add_message(state, request, None)
    decision_scheduling.schedule_decision_task(state)
    return None


def _add_message(state: MutableState, request: Start, request_id: str | None) -> None:
    if request.signal is not None:
        signals.record_signal(state, request.signal, request_id, actor=request.actor)
        message_ids.record_message(state, request)
    elif request.update is not None:
        updates.store_update(state, replace(request.update, actor=request.actor))


def _reject_signal_if_unhandled(state: MutableState, request: Start, spec: RunSpec) -> Reply | None:
    if request.signal is None:
        return None
    digest = request.signal_signature_digest
    return signals.reject_if_unhandled(state, request, spec, request.signal, digest)
