"""Signals and cancel requests."""

from perdure.coordinator.rules import decision_scheduling, message_ids, replies
from perdure.coordinator.state import run_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.errors import PayloadError
from perdure.shared.protocol import events, limits
from perdure.shared.protocol.requests import Cancel, ErrorCode, Reply, Request, Signal
from perdure.shared.protocol.state import OpenDecision
from perdure.shared.protocol.value_types import ParentRef, RunSpec, SignalData


def handle_signal(state: MutableState, sender: str, request: Signal) -> Reply:
    if reply := message_ids.reply_if_duplicate(state, request):
        return reply
    rejection = replies.reject_unless_open(state, request, request.run_id)
    rejection = rejection or replies.reject_if_task(state, request, "signals")
    signal, spec = SignalData(request.name, request.input, request.context), state.run.workflow
    rejection = rejection or reject_if_unhandled(
        state, request, spec, signal, request.signature_digest
    )
    if rejection := rejection or reject_if_full(state, request):
        return rejection
    record_signal(state, signal, request.request_id, request.external, request.actor)
    message_ids.record_message(state, request)
    return replies.accept_request(state, request)


def record_signal(
    state: MutableState,
    signal: SignalData,
    request_id: str | None,
    source: ParentRef | None = None,
    actor: str | None = None,
) -> None:
    fields = signal.name, signal.input, request_id, source, signal.context, actor
    state.add_event(events.WorkflowExecutionSignaled, *fields)
    run_transitions.record_signal(state, len(signal.input or "") + len(signal.context or ""))
    decision_scheduling.schedule_decision_task(state)


def reject_if_unhandled(
    state: MutableState, request: Request, spec: RunSpec, signal: SignalData, signature_digest: str
) -> Reply | None:
    """Rejects a signal that neither a live build nor the newest one can handle."""
    if spec.domain is not None:
        return None
    live_builds = state.context.list_live_builds(spec.get_route())
    try:
        state.context.builds.check_signal(spec, live_builds, signal, signature_digest)
    except PayloadError as error:
        return replies.reject_request(state, request, ErrorCode.REJECTED, str(error))
    return None


def reject_if_full(state: MutableState, request: Request) -> Reply | None:
    if state.run.last_event_id >= (limit := limits.MAX_HISTORY_EVENTS):
        return replies.reject_over_limit(state, request, limit, "events")
    if state.run.pending_signal_count >= (limit := limits.MAX_PENDING_SIGNALS):
        return replies.reject_over_limit(state, request, limit, "unhandled signals")
    if state.run.pending_signal_bytes >= (limit := limits.MAX_PENDING_SIGNAL_BYTES):
        return replies.reject_over_limit(state, request, limit, "bytes of signals")
    return None


def handle_cancel(state: MutableState, sender: str, request: Cancel) -> Reply:
    start_id = request.start_request_id
    if rejection := replies.reject_unless_open(state, request, request.run_id, start_id):
        return rejection
    is_repeated = state.run.cancel_requested
    if not is_repeated or state.semantics.records_repeated_cancel:
        is_from_policy = start_id is not None and request.external is None
        cause = "CHILD_POLICY_APPLIED" if is_from_policy else None
        fields = cause, request.external, request.actor
        state.add_event(events.WorkflowExecutionCancelRequested, *fields)
        run_transitions.record_cancel_request(state)
        decision_scheduling.schedule_decision_task(state)
        decision_scheduling.cancel_delay(state)
    return replies.accept_request(state, request, is_no_op=is_repeated)


def list_unseen_signals(state: MutableState, task: OpenDecision) -> tuple[SignalData, ...] | None:
    """Returns the signals recorded since `task` started, or None if some are not in memory."""
    encoded = state.get_events_after(task.started_event_id) if task.unseen_signal_count else []
    if encoded is None:
        return None
    return tuple(
        SignalData(event.signal_name, event.input, event.context)
        for event in map(events.decode_event, encoded)
        if type(event) is events.WorkflowExecutionSignaled
    )


def must_defer_signals(state: MutableState) -> bool:
    """Returns whether new signals must wait, so that a stream of them cannot starve a close."""
    task = state.decision_task
    if task is None or not task.closing:
        return False
    return bool(task.member) or task.queued_ms == state.context.now_ms
